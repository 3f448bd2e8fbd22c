"""How a computation ended, as arrays that a loop can carry."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Bool, Int

from ..._numerics.arrays import array_module
from ..._numerics.control import select
from .._errors.raising import raise_if
from .._pytrees.stored import stored_as

# The codes that all share. Each family numbers its own failures from `FIRST_FAILURE`.
RUNNING, CONVERGED, OUT_OF_ITERATIONS, OUT_OF_TIME, FIRST_FAILURE = range(5)


@stored_as("core.Status")
class Status(NamedTuple):
    """A code, with the places and numbers that its message names. The first code to be set stays.

    Example:
        >>> status = Status.start(state=0).unless_decided(True, FIRST_FAILURE, state=3)
        >>> int(status.unless_decided(True, CONVERGED).details["state"])
        3
    """

    code: Int[Array, ""]
    details: dict[str, Array]

    @classmethod
    def start(cls, **details: ArrayLike) -> "Status":
        """A running status, whose details have the shapes and types of these."""
        arrays = {name: jnp.asarray(x, jnp.result_type(x)) for name, x in details.items()}
        return cls(jnp.int32(RUNNING), arrays)

    @property
    def running(self) -> Bool[Array, ""]:
        return self.code == RUNNING

    @property
    def converged(self) -> Bool[Array, ""]:
        return self.code == CONVERGED

    @property
    def failed(self) -> Bool[Array, ""]:
        """Whether it ended in anything but convergence, a cap included."""
        return self.code > CONVERGED

    def unless_decided(self, condition: ArrayLike, code: Any, **details: Any) -> "Status":
        """This status if it has a code; otherwise `code` if `condition` holds."""
        return select(self.running & condition, self._with(code, details), self)

    def revoked_if(self, condition: ArrayLike, code: Any, **details: Any) -> "Status":
        """`code` in place of convergence if `condition` holds."""
        return select(self.converged & condition, self._with(code, details), self)

    def noting(self, code: int, **details: Any) -> "Status":
        """With these details if the code is `code`, as when `iterate` has reached a cap."""
        return select(self.code == int(code), self._with(self.code, details), self)

    def or_else(self, other: "Status") -> "Status":
        """This status if it has a code, and otherwise the other."""
        return select(self.running, other, self)

    def raise_if_failed(
        self,
        describe: Callable[["Status"], str],
        *,
        least: int = OUT_OF_ITERATIONS,
        mesh: Mesh | None = None,
    ) -> None:
        """Raise `RuntimeError(describe(self))` for codes from `least` up, also under `jit`."""
        failed = array_module(self.code).asarray(self.code) >= int(least)
        raise_if(failed, describe, self, mesh=mesh)

    def _with(self, code: Any, details: dict[str, Any]) -> "Status":
        new = {name: jnp.asarray(x, self.details[name].dtype) for name, x in details.items()}
        code = int(code) if isinstance(code, int) else code
        return Status(jnp.asarray(code, jnp.int32), self.details | new)
