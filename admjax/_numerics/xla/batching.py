"""Conditions that hold for a whole batch at once."""

import jax
from jaxtyping import Array, Bool


@jax.custom_batching.custom_vmap
def in_any_member(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """`flag` or, under `vmap`, whether it holds for any member.

    A `cond` on it stays a branch, and can be differentiated in reverse. On a batched flag `cond`
    would run both branches on a copy of the model for each member.
    """
    return flag


@in_any_member.def_vmap
def _in_any(size: int, batched: list[bool], flags: Array) -> tuple[Bool[Array, ""], bool]:
    return in_any_member(flags.any()), False
