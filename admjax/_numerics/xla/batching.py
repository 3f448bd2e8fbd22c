"""What `vmap` should do where working on all the members at once is slow or unsafe."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.core import eval_jaxpr
from jax.custom_batching import custom_vmap, sequential_vmap
from jaxtyping import Array, Bool

from ..arrays import stop_gradients
from .backend import backend_of
from .tracing import opened

_Result = TypeVar("_Result")


@custom_vmap
def in_any_member(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """`flag` or, under `vmap`, whether it holds for any member.

    A `cond` on it stays a branch, and can be differentiated in reverse. On a batched flag `cond`
    would run both branches on a copy of the model for each member.
    """
    return flag


@in_any_member.def_vmap
def _in_any(size: int, batched: list[bool], flags: Array) -> tuple[Bool[Array, ""], bool]:
    return in_any_member(flags.any()), False


def in_turn(search: Callable[[], _Result]) -> _Result:
    """`search()`, with no derivative. On a CPU, `vmap` runs its members one after another.

    A batch of loops of unequal lengths would wait for the longest, and copy its tables each trip.
    An object that keeps what it computes must be made inside `search`, or its tracers leak.
    """
    traced, shapes = jax.make_jaxpr(search, return_shape=True)()
    jaxpr = opened(traced.jaxpr)

    def run(arrays: list[Any]) -> list[Any]:
        return eval_jaxpr(jaxpr, [], *arrays)

    way = sequential_vmap(run) if backend_of().members_in_turn else run
    return jax.tree.structure(shapes).unflatten(way(stop_gradients(list(traced.consts))))


def one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which calls LAPACK, with the members of a `vmap` in turn on a CPU.

    Batched LAPACK calls wait for XLA's threads, and two at once can hold them all for ever. So
    the choice is left to the compiler, which knows the platform for certain.
    """

    def plain(*arguments: Any) -> Any:
        return function(*arguments)

    guarded = custom_vmap(plain)

    @guarded.def_vmap
    def by_platform(size: int, batched: list[Any], *arguments: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, tuple(batched))
        results = lax.platform_dependent(
            *arguments, cpu=jax.vmap(sequential_vmap(plain), axes), default=jax.vmap(plain, axes)
        )
        return results, jax.tree.map(lambda _: True, results)

    return guarded
