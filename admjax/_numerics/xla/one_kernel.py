"""Compiling a loop of small operations into one piece of machine code.

XLA's CPU runtime dispatches each operation of a loop on its own, which costs far more than the
arithmetic of a tabular update. It compiles the very smallest loops whole, and marks them with an
attribute. Setting that attribute gives larger loops the same treatment.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.core import eval_jaxpr
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, Primitive, jaxprs_in_params
from jax.interpreters import ad, batching, mlir
from jaxtyping import PyTree

from ..slices import item
from .backend import backend_of
from .callbacks import is_export
from .kernel_trial import kernels_work
from .tracing import opened

# Only these are known to need nothing from the runtime, as a scatter, sort or callback does.
_PLAIN = """
    abs add and bitcast_convert_type broadcast_in_dim ceil clamp closed_call clz concatenate
    cond convert_element_type copy cos custom_jvp_call div dynamic_slice dynamic_update_slice eq
    erf_inv exp expm1 floor gather ge gt integer_pow iota is_finite jit le log log1p logistic lt
    max min mul ne neg not or pad pow random_unwrap random_wrap rem reshape rev round rsqrt scan
    select_n shift_left shift_right_arithmetic shift_right_logical sign sin slice split sqrt
    square squeeze stack stop_gradient sub tanh transpose unstack while xor
""".split()  # noqa: SIM905
# XLA hands larger reductions than this to a library.
_REDUCTIONS = """
    argmax argmin cummax cumsum reduce reduce_and reduce_max reduce_min reduce_or reduce_sum
""".split()  # noqa: SIM905
LARGEST_REDUCTION = 4095


def fits_one_kernel(function: Callable[..., PyTree], *arguments: PyTree) -> bool:
    """Whether `as_one_kernel` would compile this call whole."""
    return _is_plain(jax.make_jaxpr(function)(*arguments).jaxpr) and kernels_work()


def as_one_kernel(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`function(*arguments)`, compiled whole if it can be. Under `vmap` the members take turns."""
    if not backend_of().whole_loop:
        return function(*arguments)
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    # The rules outlive this trace, so they must not hold its constants.
    jaxpr = opened(traced.jaxpr)

    def call(constants: list[Any], leaves: list[Any]) -> list[Any]:
        return eval_jaxpr(jaxpr, [], *leaves, *constants)

    @jax.custom_batching.custom_vmap
    def whole(constants: list[Any], leaves: list[Any]) -> list[Any]:
        # XLA aborts on such a kernel if an input goes unused. So all are passed out again, and
        # barriers keep it from folding constant ones in or dropping the extra outputs.
        def one_kernel(*inputs: Any) -> Any:  # `stoppable.py` knows it by this name.
            return call(*inputs), lax.optimization_barrier(inputs)

        outputs = jax.jit(one_kernel)(*lax.optimization_barrier((constants, leaves)))
        return lax.optimization_barrier(jax.tree.map(_mark.bind, outputs))[0]

    @whole.def_vmap
    def in_turn(size: int, batched: list[Any], *inputs: Any) -> tuple[list[Any], list[bool]]:
        def each(inputs: list[Any]) -> list[Any]:
            def one(member: Any) -> list[Any]:
                own = jax.tree.map(lambda x, rows: item(x, member) if rows else x, inputs, batched)
                return call(*own)

            return lax.map(one, lax.iota("int32", size))

        if size:
            # Entering a kernel costs more than a small one takes, so the members share one.
            results = as_one_kernel(each, list(inputs))
        else:
            results = [lax.full((0, *x.shape), 0, x.dtype) for x in jax.tree.leaves(shapes)]
        return results, [True] * len(results)

    # JAX would differentiate the rule above under a further `vmap`, and so without end.
    smooth = jax.custom_jvp(lambda *inputs: whole(*inputs))
    smooth.defjvp(lambda at, tangents: (smooth(*at), jax.jvp(call, at, tangents)[1]))

    way = smooth if _is_plain(jaxpr) and kernels_work() else call
    results = way(list(traced.consts), jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _lower_mark(context: Any, output: Any) -> Any:
    """Only the lowering knows where a program will run.

    A program that XLA splits among devices talks to the others, which a kernel cannot do. And an
    exported one may meet any later XLA.
    """
    module = context.module_context
    devices = module.axis_context
    if isinstance(devices, mlir.SPMDAxisContext):
        is_alone = devices.manual_axes >= set(devices.mesh.axis_names)
    else:
        is_alone = getattr(devices, "num_devices", 1) == 1
    if not is_alone or tuple(module.platforms) != ("cpu",) or is_export(context):
        return [output]
    mark = functools.partial(set_xla_metadata, xla_cpu_small_call="true", inlineable="false")
    return mlir.lower_fun(mark, multiple_results=False)(context, output)


# Gives its argument, and marks the call that made it.
_mark = Primitive("one_kernel_mark")
_mark.def_impl(lambda output: output)
_mark.def_abstract_eval(lambda output: output)
mlir.register_lowering(_mark, _lower_mark, cacheable=False)
batching.defvectorized(_mark)
ad.deflinear2(_mark, lambda slope, _: [slope])


def _is_plain(jaxpr: Jaxpr) -> bool:
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name in _REDUCTIONS:
            if math.prod(getattr(equation.invars[0].aval, "shape", ())) > LARGEST_REDUCTION:
                return False
        elif name not in _PLAIN:
            return False
        if not all(map(_is_plain, jaxprs_in_params(equation.params))):
            return False
    return True
