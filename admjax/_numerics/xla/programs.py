"""Compiled programs. The package compiles through `jit` and `filter_jit` alone.

They differ from their namesakes in these ways. A call is traced for the device that its arguments
are on, or that it is lowered for, and with none of a mesh's axes in its types. Small work goes to
the CPU unless the user has chosen a device. A call that is given a bare function is traced
afresh, and reuses an executable only if the trace is the same. An outermost call raises its errors
on the host, and Ctrl-C stops its long loops. And the programs least recently used are dropped, so
that a long process stays small.
"""

import functools
import inspect
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar, overload

import equinox as eqx
import jax
from jax.core import eval_jaxpr
from jax.extend.core import Jaxpr
from jaxtyping import PyTree

from . import cache_limits
from .axes import with_plain_types
from .backend import backend_of, beside, default_platform, on_device, spare_cpu, tuned_for
from .boundary import can_note, entry_point, note_failure
from .captures import fingerprint, holds_bare_function
from .interrupts import Flag, can_interrupt, interruptibly
from .lifting import HostNeeded, raise_first, with_failure_flag, without_callbacks
from .retargeting import for_any_backend
from .stoppable import replay
from .survey import mean_width, operations, survey
from .tracing import is_outermost, opened, under_jit

_Function = TypeVar("_Function", bound=Callable[..., Any])

# The operations in all the programs that are kept. A solver has a thousand or two.
MOST_OPERATIONS = 60_000
# A small program costs more than its operations, and a huge one must not push out all others.
_WEIGHTS = 150, 5000

# A kernel takes microseconds to launch and holds some tens of operations. In that time a CPU does
# each of them on about this many numbers.
_LEAST_FOR_ACCELERATOR = 1000

# XLA gives each fused operation three memory maps of its own. Its older code generator shares
# them, compiles faster, and is as quick on small arrays, scatters aside. JAX 0.11 removed it.
_COMPACT = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}
_WIDEST_COMPACT = 2**16 if jax.__version_info__ < (0, 11) else -1

_programs: "weakref.WeakSet[Program]" = weakref.WeakSet()
_lock, _clock = threading.RLock(), itertools.count()


@overload
def jit(function: _Function, /, **options: Any) -> _Function: ...
@overload
def jit(**options: Any) -> Callable[[_Function], _Function]: ...
def jit(function: Any = None, /, **options: Any) -> Any:
    """As `jax.jit`, with the options `static_argnums` and `static_argnames`."""
    return functools.partial(jit, **options) if function is None else Program(function, **options)


def filter_jit(function: _Function, /, **options: Any) -> _Function:
    """As `equinox.filter_jit`: whatever is not an array is static, in the results too."""
    return Program(function, filtered=True, **options)  # pyright: ignore[reportReturnType]


@jax.tree_util.register_static
class _Static(NamedTuple):
    """A pytree without its arrays. Types are kept because `1 == 1.0 == True`."""

    structure: Any
    leaves: tuple[Any, ...]
    types: tuple[type, ...]

    def around(self, arrays: Sequence[Any]) -> PyTree:
        rest = iter(arrays)
        return self.structure.unflatten([next(rest) if x is None else x for x in self.leaves])


def _split(tree: PyTree, is_array: Callable[[Any], bool]) -> tuple[list[Any], _Static]:
    leaves, structure = jax.tree.flatten(tree)
    traced = list(map(is_array, leaves))
    rest = tuple([None if flag else leaf for leaf, flag in zip(leaves, traced, strict=True)])
    return list(itertools.compress(leaves, traced)), _Static(structure, rest, (*map(type, rest),))


class _Entry:
    """One trace and its executables. JAX frees them when the functions made here are dropped."""

    def __init__(self, flat: Callable[..., Any], arrays: Sequence[Any], options: Any) -> None:
        self.inner: Any = jax.jit(flat)
        self.jaxpr = self.inner.trace(*arrays).jaxpr.jaxpr
        self.survey = survey(self.jaxpr)
        self.used, self.has_run = next(_clock), False
        if (
            self.survey.widest <= _WIDEST_COMPACT
            and not self.survey.scatters
            and backend_of(arrays).platform == "cpu"
        ):
            options = {**_COMPACT, **(options or {})}
        self.options, self.lifts = options, self.survey.checks and not self.survey.sharded

    @functools.cached_property
    def has_loops(self) -> bool:
        return not operations(self.jaxpr).isdisjoint(("scan", "while"))

    @functools.cached_property
    def is_narrow(self) -> bool:
        """Whether its operations are so small that a CPU would be done before a GPU's launches."""
        return mean_width(self.jaxpr) < _LEAST_FOR_ACCELERATOR

    @functools.cached_property
    def flagged(self) -> Any:
        """Gives `inner`'s results, and the flag of failure that an exported program needs."""
        return jax.jit(_replayed(with_failure_flag, self.inner))

    @functools.cached_property
    def outermost(self) -> Any:
        """Takes the flag of Ctrl-C and the arrays, and gives `inner`'s results and its failures."""
        inner, lifts = self.inner, self.lifts
        whole = jax.jit(_replayed(without_callbacks, inner), inline=True) if lifts else inner

        def outermost(flag: Flag | None, *arrays: Any) -> Any:
            if flag is None:
                outputs = whole(*arrays)
            else:
                traced = whole.trace(*arrays)
                outputs = traced.out_tree.unflatten(replay(flag, traced.jaxpr, *arrays))
            return outputs if lifts else (outputs, [])

        outermost.__name__ = inner.__name__
        # JAX takes compiler options for an outermost call only.
        return jax.jit(outermost, compiler_options=self.options)

    def run(self, call: Callable[[Flag | None], list[Any]], arrays: Sequence[Any]) -> list[Any]:
        """The results of the calls of `outermost` that `call(flag)` makes, or the first error."""
        outcomes = self._waited_for(call, arrays)
        try:
            for _, failures in outcomes:
                raise_first(failures)
        except HostNeeded:
            self.lifts = False
            vars(self).pop("outermost", None)
            outcomes = self._waited_for(call, arrays)
        return [results for results, _ in outcomes]

    def _waited_for(self, call: Callable[[Flag | None], Any], arrays: Sequence[Any]) -> Any:
        """`call(flag)`, waited for if it may be long."""
        self.has_run = True
        if (
            self.survey.stoppable
            and can_interrupt()
            and backend_of(arrays).platform == "cpu"
            and _on_one_device(arrays)
        ):
            return interruptibly(lambda flag: jax.block_until_ready(call(flag)))
        return call(None)


def _replayed(way: Callable[..., Any], inner: Any) -> Callable[..., Any]:
    """The function that gives `inner`'s results, and whatever else `way` finds on running it."""

    def replayed(*arrays: Any) -> Any:
        traced = inner.trace(*arrays)
        outputs, found = way(traced.jaxpr, *arrays)
        return traced.out_tree.unflatten(outputs), found

    replayed.__name__ = inner.__name__
    return replayed


class Program:
    """A function, and the traces that are kept of it."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        filtered: bool = False,
        static_argnums: int | Sequence[int] = (),
        static_argnames: str | Sequence[str] = (),
        compiler_options: dict[str, Any] | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.filtered, self.options = function, filtered, compiler_options
        self.is_array = eqx.is_array if filtered else lambda _: True
        self.static = set(jax.tree.leaves((static_argnums, static_argnames)))
        for place in enumerate(inspect.signature(function).parameters if self.static else ()):
            self.static.update(place if self.static.intersection(place) else ())
        self.entries: dict[Hashable, _Entry] = {}
        with _lock:
            _programs.add(self)

    @entry_point
    def __call__(self, *positional: Any, **keywords: Any) -> Any:
        arrays, static = self._arguments(positional, keywords)
        is_free = tuned_for.value is None
        call = functools.partial(self._call, (positional, keywords), static, can_note(), is_free)
        with beside(arrays):
            results, (rest, flagged) = with_plain_types(call, arrays)
        if flagged:
            note_failure(results.pop())
        return rest.around(results)

    def _call(
        self, arguments: PyTree, static: Any, notes: bool, is_free: bool, *arrays: Any
    ) -> Any:
        """The arrays of the results, then the rest and whether a flag of failure ends the first.

        The call `is_free` if no call around it has settled the kind of device.
        """
        if jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
            results, rest = jax.jit(self._flat(static))(*map(jax.numpy.asarray, arrays))
            return results, (rest, False)
        entry, inputs, rest = self._prepared(arguments, list(arrays), static)
        if is_outermost():
            if is_free and (cpu := spare_cpu(inputs)) and entry.is_narrow:
                with on_device(cpu):
                    return self._call(arguments, static, notes, False, *arrays)
            [(results, own)] = entry.run(lambda flag: [entry.outermost(flag, *inputs)], inputs)
            if self.filtered:
                jax.block_until_ready(results[:1])  # so that a failure on the device is raised here
            return results, (rest or own, False)
        flagged = notes and entry.survey.checks and under_jit()
        program = entry.flagged if flagged else entry.inner
        if is_free and entry.has_loops and under_jit():
            program = functools.partial(for_any_backend, program)
        (results, own), *failed = program(*inputs) if flagged else [program(*inputs)]
        return [*results, *failed], (rest or own, flagged)

    def on_threads(self, shares: Sequence[Any], *others: Any) -> list[Any]:
        """`[self(share, *others) for share in shares]` at once, for arrays of one shape.

        The caller must be `beside` the arguments.
        """
        first = shares[0], *others
        entry, arrays, rest = self._prepared(first, *self._arguments(first, {}))
        common, wide = jax.device_put(arrays[1:]), jax.enable_x64.value

        def call(flag: Flag | None) -> list[Any]:
            compiled = entry.outermost.trace(flag, *arrays).lower().compile()

            def one(share: Any) -> Any:
                with jax.enable_x64(wide):  # The setting is per thread.
                    return jax.block_until_ready(compiled(flag, share, *common))

            pool = ThreadPoolExecutor(len(shares))
            try:
                return list(pool.map(one, shares))
            finally:
                pool.shutdown(wait=False)  # After Ctrl-C, the flag ends them.

        return [(rest or own).around(results) for results, own in entry.run(call, arrays)]

    def _arguments(self, positional: Any, keywords: Any) -> tuple[list[Any], Any]:
        """The arrays, and all the rest."""
        fixed = ()
        if self.static:
            given = {**dict(enumerate(positional)), **keywords}
            fixed = tuple((at, x, type(x)) for at, x in given.items() if at in self.static)
            positional = [None if at in self.static else x for at, x in enumerate(positional)]
            keywords = {name: x for name, x in keywords.items() if name not in self.static}
        arrays, rest = _split((positional, keywords), self.is_array)
        return arrays, (rest, fixed)

    def _flat(self, static: Any) -> Callable[..., Any]:
        """A new function of the arrays alone, of which JAX has no trace yet."""
        function, is_array = self.function, self.is_array

        def flat(*arrays: Any) -> Any:
            positional, keywords = static[0].around(arrays)
            given = {**dict(enumerate(positional)), **keywords, **{x[0]: x[1] for x in static[1]}}
            positional = [given.pop(at) for at in range(len(positional))]
            return _split(function(*positional, **given), is_array)

        flat.__name__ = getattr(function, "__name__", "function")
        return flat

    def _prepared(
        self, arguments: PyTree, arrays: list[Any], static: Any
    ) -> tuple[_Entry, list[Any], _Static | None]:
        """What to run, its inputs and, for a fresh trace, its results without their arrays."""
        platform = default_platform(), tuned_for.value
        key = static, platform, tuple([getattr(array, "shape", ()) for array in arrays])
        try:
            entry = self.entries.get(key)
        except TypeError:  # A callable object need not have a hash.
            entry = None
        if entry is not None:
            entry.used = next(_clock)
            return entry, arrays, None
        flat = self._flat(static)
        if not holds_bare_function(arguments):
            return self._kept(key, flat, arrays), arrays, None
        if not is_outermost():
            # A transformation may yet call rules of differentiation that no trace shows.
            _evict()
            return _Entry(flat, arrays, None), arrays, None
        traced = jax.jit(flat).trace(*arrays)
        jaxpr, inputs = traced.jaxpr.jaxpr, [*arrays, *traced.jaxpr.consts]
        key = fingerprint(jaxpr), platform
        entry = self.entries.get(key) or self._kept(key, _evaluator(jaxpr, flat.__name__), inputs)
        entry.used = next(_clock)
        return entry, inputs, traced.out_info[1]

    def _kept(self, key: Hashable, flat: Callable[..., Any], arrays: Sequence[Any]) -> _Entry:
        _evict()
        entry = _Entry(flat, arrays, self.options)
        with _lock:
            self.entries[key] = entry
        return entry


def _evaluator(jaxpr: Jaxpr, name: str) -> Callable[..., Any]:
    """Its constants come last, as inputs, so that a new captured array compiles nothing."""
    jaxpr = opened(jaxpr)

    def flat(*inputs: Any) -> Any:
        return eval_jaxpr(jaxpr, [], *inputs), None

    flat.__name__ = name
    return flat


def _on_one_device(arrays: Sequence[Any]) -> bool:
    if jax.device_count() == 1:
        return True
    placed = (array.devices() for array in arrays if isinstance(array, jax.Array))
    return jax.sharding.get_abstract_mesh().empty and all(len(each) == 1 for each in placed)


def _evict() -> None:
    cache_limits.enforce(_keep_newest(MOST_OPERATIONS), lambda: _keep_newest(MOST_OPERATIONS // 4))


def _keep_newest(operations: int) -> int:
    """Drop the other programs, and count their operations."""
    # Traces made inside others have a budget apart, since one large program may make hundreds.
    left = {False: operations, True: operations}
    with _lock:
        kept = [(each.entries, *item) for each in _programs for item in each.entries.items()]
        for entries, key, entry in sorted(kept, key=lambda item: -item[2].used):
            left[entry.has_run] -= min(max(entry.survey.size, _WEIGHTS[0]), _WEIGHTS[1])
            if left[entry.has_run] < 0:
                del entries[key]
    return max(-left[True], 0)
