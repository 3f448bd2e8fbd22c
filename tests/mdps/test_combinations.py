"""Every backup, method, criterion and operator together: refused, or right with its derivative."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import A, Case, K, Lookup, S
from scipy.special import logsumexp

import admjax as adm
from admjax.mdps._backups.base import Backup
from admjax.mdps._backups.expected import ExpectedBackup
from admjax.mdps._backups.robust import RobustBackup
from admjax.mdps._methods.backward_induction import BackwardInduction
from admjax.mdps._methods.entropic_value_iteration import EntropicBackup
from admjax.mdps._methods.gauss_seidel import GaussSeidel
from admjax.mdps._methods.modified_policy_iteration import ModifiedPolicyIteration
from admjax.mdps._methods.policy_iteration import PolicyIteration
from admjax.mdps._methods.soft_value_iteration import SoftBackup
from admjax.mdps._methods.value_iteration import ValueIteration
from admjax.mdps._solve.method import Method
from admjax.mdps._solve.running import run
from admjax.models._mdp.overflow import Overflow
from admjax.models._operators import build

RNG = np.random.default_rng(0)
# Every row has a way to the last state, and no state twice, so that a dense table can hold it.
SUCCESSORS = np.sort(RNG.random((S, A, S - 1)).argsort(-1)[..., :K], -1).astype(np.int32)
SUCCESSORS[..., -1] = S - 1
LOGITS, TILTS, REWARDS, SLOPES = RNG.normal(size=(4, S, A, K))
MASK = np.arange(S * A).reshape(S, A) % 5 > 0
HORIZON = 4

BACKUPS = {
    "expected": lambda x: ExpectedBackup(),
    "soft": lambda x: SoftBackup(jnp.asarray(0.5 + x)),
    "robust": lambda x: RobustBackup(),
    "entropic": lambda x: EntropicBackup(jnp.asarray(0.1 + x)),
}
METHODS = {
    "value iteration": ValueIteration(),
    "Gauss-Seidel": GaussSeidel(),
    "policy iteration": PolicyIteration(),
    "modified": ModifiedPolicyIteration(),
}
QUESTIONS = [
    *itertools.product(METHODS, ["discounted", "total", "average"]),
    ("backward induction", "horizon"),
]


def case_at(x, criterion, xp=np):
    weights = xp.exp(LOGITS + x * TILTS)
    terminal = (np.arange(S) == S - 1) & (criterion != "average")
    probs = weights / weights.sum(-1, keepdims=True)
    return Case(SUCCESSORS, probs, REWARDS + x * SLOPES - 1, terminal, MASK)


def gamma_at(x, criterion):
    return 1.0 if criterion == "total" else 0.8 + x


def stored(case, gamma, operator):
    flags = {"terminal": case.terminal, "mask": case.mask}
    if operator == "dense":
        places = SUCCESSORS[..., None] == np.arange(S)
        T, rewards = ((x[..., None] * places).sum(2) for x in (case.probs, case.rewards))
        return adm.DiscreteMDP(T, rewards, gamma, **flags)
    if operator == "listed":
        return Lookup(*map(jnp.asarray, case), jnp.asarray(gamma))
    if operator == "sharded":
        return adm.SparseMDP(*case[:3], gamma, **flags)
    # All but the first outcome of each row overflow, which is the sparse operator's harder case.
    rest = (table[..., 1:].ravel() for table in case[:3])
    overflow = Overflow(np.arange(S * A).repeat(K - 1), *rest, K - 1)
    return adm.SparseMDP(*(x[..., :1] for x in case[:3]), gamma, overflow=overflow, **flags)


def reference(x, backup, criterion):
    """The equation as it is written, repeated in NumPy."""
    gamma = 1 if criterion == "average" else gamma_at(x, criterion)
    case, other = case_at(x, criterion), case_at(x + 1, criterion)

    def lookahead(case, U):
        returns = case.rewards + gamma * U[SUCCESSORS]
        if backup == "entropic":
            return -logsumexp(-(0.1 + x) * returns, -1, case.probs) / (0.1 + x)
        if backup == "trial":
            return (case.probs * returns).sum(-1) + gamma * (U.min() - U[SUCCESSORS[..., 0]]) / 100
        return (case.probs * returns).sum(-1)

    U = np.zeros(S)
    for _ in range(HORIZON if criterion == "horizon" else 400):
        Q = lookahead(case, U)
        Q = np.where(MASK, np.minimum(Q, lookahead(other, U)) if backup == "robust" else Q, -np.inf)
        best = (0.5 + x) * logsumexp(Q / (0.5 + x), 1) if backup == "soft" else Q.max(1)
        before, U = U, np.where(case.terminal, 0, best)
    return (U - before if criterion == "average" else U).mean()


def assert_right(value, backup, criterion):
    (found, bound), slope = jax.value_and_grad(value, has_aux=True)(0.0)
    truth, ahead, behind = (reference(x, backup, criterion) for x in (0, 1e-6, -1e-6))
    assert abs(found - truth) <= min(bound + 1e-13, 1e-7)
    np.testing.assert_allclose(slope, (ahead - behind) / 2e-6, rtol=1e-6)


def is_refused(backup, method, criterion, operator):
    if criterion == "average" and (backup, method) != ("expected", "value iteration"):
        return True
    if method in ("policy iteration", "modified") and backup != "expected":
        return True
    return (method, operator) == ("Gauss-Seidel", "sharded")


@pytest.mark.thorough
@pytest.mark.parametrize("operator", ["dense", "sparse", "listed", "sharded"])
@pytest.mark.parametrize(("method", "criterion"), QUESTIONS)
@pytest.mark.parametrize("backup", BACKUPS)
@pytest.mark.sweep
def test_each_combination_is_right_or_refused(monkeypatch, backup, method, criterion, operator):
    monkeypatch.setattr(build, "_MOST_TABULATED", 0)
    mesh = jax.make_mesh((1,), ("devices",)) if operator == "sharded" else None

    def value(x):
        gamma = gamma_at(x, criterion)
        model, other = (stored(case_at(y, criterion, jnp), gamma, operator) for y in (x, x + 1))
        solution = run(
            model,
            METHODS.get(method, BackwardInduction(horizon=HORIZON)),
            BACKUPS[backup](x),
            alternative_models=(other,) if backup == "robust" else (),
            average=criterion == "average",
            mesh=mesh,
        )
        return solution.value, solution.error_bound

    if is_refused(backup, method, criterion, operator):
        with pytest.raises(ValueError, match=r"takes only|needs expected values|use a mesh"):
            value(0.0)
    else:
        assert_right(value, backup, criterion)


class TrialBackup(Backup):
    """With a chance of 1%, taken from the first outcome, the worst state comes next."""

    def lookahead(self, U):
        change = (U.min() - U[SUCCESSORS[..., 0]]) / 100
        return self.model.lookahead(U) + self.model.discounts[:, None] * change


class Reckless(Method):
    """Proposes nonsense at every other step, for a while."""

    def init(self, criterion):
        return jnp.int32(0)

    def step(self, criterion, last, carry):
        wild = (carry % 2 == 1) & (carry < 20) & ~criterion.model.terminal
        return jnp.where(wild, 100 * jnp.arange(S), last.sweep.after), 0, carry + 1


@pytest.mark.thorough
def test_a_new_backup_gets_its_derivative_and_a_new_method_cannot_spoil_a_bound():
    def value(x):
        model = stored(case_at(x, "discounted", jnp), gamma_at(x, "discounted"), "dense")
        solution = run(model, Reckless(), TrialBackup())
        return solution.value, solution.error_bound

    assert_right(value, "trial", "discounted")
