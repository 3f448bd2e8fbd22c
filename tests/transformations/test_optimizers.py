"""Every optimiser of optax takes a step, and its state is saved and loaded."""

import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import admjax as adm
from admjax._numerics.optimizers import descend

WEIGHTS = {"w": np.array([[1.0, -2.0], [0.5, 3.0]])}


def built_in():
    """Those that need only a learning rate, but for one that wants a gradient per example."""
    for package in optax, contrib:
        for name, make in inspect.getmembers(package, inspect.isfunction):
            first, *rest = [*inspect.signature(make).parameters.values(), None]
            optional = all(each.default is not each.empty for each in rest[:-1])
            if first and first.name == "learning_rate" and optional and name != "noisy_sgd":
                yield name, make


OPTIMIZERS = {name: lambda make=make: make(0.1) for name, make in built_in()} | {
    "polyak_sgd": optax.polyak_sgd,
    "zoom": optax.lbfgs,
    "backtracking": lambda: optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)),
    "plateau": lambda: optax.chain(optax.sgd(0.1), contrib.reduce_on_plateau()),
    "sam": lambda: contrib.sam(optax.sgd(0.1), optax.sgd(0.01), opaque_mode=True),
    "mechanize": lambda: contrib.mechanize(optax.adam(1.0)),
    "injected": lambda: optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.1, 0, 9)),
    "finite": lambda: optax.apply_if_finite(optax.adam(0.1), 3),
    "multi_steps": lambda: optax.MultiSteps(optax.adam(0.1), 2),
}


def loss(weights):
    return (weights["w"] ** 2).sum()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_each_steps_in_a_loop_and_its_state_loads(tmp_path):
    def stepped(optimizer):
        def step(_, carry):
            return descend(optimizer, *carry, *jax.value_and_grad(loss)(carry[0]), loss)

        weights = jax.tree.map(jnp.asarray, WEIGHTS)
        return jax.lax.fori_loop(0, 2, step, (weights, optimizer.init(weights)))[1]

    def filled(like):
        is_key = jnp.issubdtype(like.dtype, jax.dtypes.prng_key)
        return jax.random.key(1) if is_key else np.ones(like.shape, like.dtype)

    assert {"adam", "prodigy", "sophia", "momo", "muon"} <= OPTIMIZERS.keys()
    for name, make in OPTIMIZERS.items():
        state = jax.tree.map(filled, jax.eval_shape(lambda make=make: stepped(make())))
        adm.save(tmp_path / "state.adm", state)
        loaded = adm.load(tmp_path / "state.adm")
        assert jax.tree.structure(loaded) == jax.tree.structure(state), name
        chex.assert_trees_all_equal_shapes_and_dtypes(loaded, state)


@pytest.mark.parametrize("method", ["evolution_strategies", "isotropic_evolution_strategies"])
def test_a_line_search_needs_a_loss(method, key):
    arms = adm.DiscreteMDP([[[1.0], [1.0]]], [[0.0, 1.0]], 1.0, horizon=1)
    with pytest.raises(TypeError, match="as a line search does"):
        getattr(adm.policy_search, method)(arms, key=key, optimizer=optax.lbfgs())
