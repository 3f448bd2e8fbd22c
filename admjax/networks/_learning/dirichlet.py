"""Bayesian learning of tables from complete records (book, section 4.2)."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ..._numerics.arrays import array_module, to_device
from ..._numerics.xla.programs import jit
from ...core._pytrees import summary
from ...models import BayesNet
from ...models._checks import as_array
from ...models._network import LabelsByVariable, Parents, Structure, positions, with_tables
from .._cases import Data, require
from .maximum_likelihood import dtype_of, normalized, read_tallies

# One number for every cell, or a number or a table for each variable.
Pseudocount = Any


class Dirichlet(eqx.Module):
    """A posterior over tables: an independent Dirichlet distribution for each row.

    Attributes:
        alpha: Its parameters, shaped like the tables. They are the `pseudocount` for more data.
        mean: The network of posterior means.
    """

    alpha: dict[Any, Float[Array, "..."]]
    mean: BayesNet

    __repr__ = summary

    def sample(self, key: PRNGKeyArray) -> BayesNet:
        """One network drawn from the posterior."""
        alpha = [self.alpha[name] for name in self.mean.variables]
        return with_tables(self.mean._structure, random_tables(key, alpha), alpha[0].dtype)


def dirichlet_posterior(
    graph: BayesNet | Parents,
    data: Data,
    *,
    pseudocount: Pseudocount = None,
    equivalent_sample_size: Any = None,
    labels: LabelsByVariable | None = None,
) -> Dirichlet:
    """The Bayesian estimate of the tables: counts plus pseudocounts (book, section 4.2).

    Args:
        pseudocount: The prior count of every cell, or a number or a table for each variable. The
            default of 1 is the uniform prior.
        equivalent_sample_size: In place of that, a total to spread over each table's cells (BDeu).

    The other arguments are as for `maximum_likelihood`.
    """
    structure, tallies = read_tallies(graph, data, labels)
    prior, dtype = prior_counts(structure, pseudocount, equivalent_sample_size), dtype_of(graph)
    alpha = [tally + each for tally, each in zip(tallies, prior, strict=True)]
    mean = with_tables(structure, [normalized(each, dtype) for each in alpha], dtype)
    return Dirichlet(structure.by_name(to_device(each, dtype) for each in alpha), mean)


def prior_counts(
    structure: Structure, pseudocount: Pseudocount, sample_size: Any, *, or_zero: bool = False
) -> list[Any]:
    """The pseudocounts of each table, in its shape."""
    if pseudocount is not None and sample_size is not None:
        raise ValueError("Pass pseudocount or equivalent_sample_size, but not both.")
    name = "pseudocount" if sample_size is None else "equivalent_sample_size"
    given = next(each for each in (sample_size, pseudocount, 1.0) if each is not None)
    if isinstance(given, Mapping):
        positions(structure.variables, list(given), f" for {name} to name")
        for variable in structure.variables:
            if variable not in given:
                raise ValueError(f"{name} must have an entry for {variable!r} too.")

    def checked(v: int, value: Any) -> Any:
        prior, shape = as_array(name, value), structure.shape(structure.family(v))
        where = f"{name} for {structure.variables[v]!r}"
        if prior.shape not in ((), shape):
            raise ValueError(f"{where} must be a number or have shape {shape}, not {prior.shape}.")
        valid = ((prior >= 0 if or_zero else prior > 0) & (prior < np.inf)).all()
        sign = "at least 0" if or_zero else "positive"
        require(valid, lambda: f"{where} must be finite and {sign}.")
        cells = 1 if sample_size is None else math.prod(shape)
        return array_module(prior).broadcast_to(prior / cells, shape)

    return [
        checked(v, given.get(variable) if isinstance(given, Mapping) else given)
        for v, variable in enumerate(structure.variables)
    ]


@jit
def random_tables(key: PRNGKeyArray, alpha: Sequence[Any]) -> list[Array]:
    """A Dirichlet draw for each row."""
    logs = jax.random.loggamma(
        key, jnp.concatenate([each.ravel() for each in alpha]), dtype=alpha[0].dtype
    )
    parts = jnp.split(logs, np.cumsum([each.size for each in alpha[:-1]], dtype=int))
    return [
        jax.nn.softmax(part.reshape(each.shape)) for part, each in zip(parts, alpha, strict=True)
    ]
