"""Equal modules hash alike, and JAX's caches still keep their numbers apart."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import admjax as adm


class Toll(adm.Problem):
    fee: jax.Array = eqx.field(converter=jnp.asarray)
    lanes: int = eqx.field(static=True, default=1)
    gamma = 0.9
    action_space = observation_space = adm.Discrete(1)

    def reset(self, key):
        return 0

    def step(self, key, state, action):
        return adm.Step(state, self.fee, False)

    def add(self, total, _):
        return total + self.fee, None

    def __call__(self, total):
        return total + self.fee


def paid(step):
    return step(None, 0, 0).reward


def test_equal_models_hash_alike():
    one, same, other = (adm.problems.hex_world(gamma=gamma) for gamma in (0.5, 0.5, 0.75))
    assert one == same and hash(one) == hash(same)
    assert {one: 1, other: 2}[same] == 1
    assert len({hash(Toll(1.0)), hash(Toll(1.0, lanes=2)), hash(Toll(np.ones(2)))}) == 3


def test_a_jitted_method_keeps_its_own_numbers():
    fees = [1.0, 2.0, 0.0, -0.0]
    steps = [jax.jit(Toll(fee).step) for fee in fees]
    assert [str(float(paid(step))) for step in steps] == list(map(str, fees))
    # The first step is still in JAX's cache, for a model of equal value.
    assert jax.grad(lambda fee: paid(jax.jit(Toll(fee).step)))(1.0) == 1


def test_a_jitted_module_keeps_its_own_numbers():
    one, two = jax.jit(Toll(1.0)), Toll(2.0)
    assert one(0.0) == 1
    assert jax.jit(lambda total: jax.jit(two)(total))(0.0) == 2
    assert jax.grad(lambda fee: jax.jit(Toll(fee))(0.0))(1.0) == 1


@pytest.mark.parametrize("traced", [False, True])
def test_methods_of_like_models_may_be_compiled_inside_jit(traced):
    def totals(*models):
        bodies = [model.add for model in models]
        sums = [jax.lax.scan(body, 0.0, length=2)[0] for body in bodies]
        return *sums, paid(jax.jit(models[1].step))

    models = Toll(1.0), Toll(2.0)
    assert (jax.jit(totals)(*models) if traced else jax.jit(lambda: totals(*models))()) == (2, 4, 2)


def test_a_method_is_a_pytree_of_its_model():
    model = Toll(1.0)
    assert model.step == model.step != Toll(1.0).step
    assert jax.jit(paid)(model.step) == paid(pickle.loads(pickle.dumps(model.step))) == 1


def test_a_method_is_saved_as_equinox_binds_it(tmp_path):
    adm.save(tmp_path / "step.adm", {"step": eqx.Module.__getattribute__(Toll(2.0), "step")})
    assert paid(adm.load(tmp_path / "step.adm", like={"step": Toll(1.0).step})["step"]) == 2
