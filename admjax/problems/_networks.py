"""Bayesian networks, a decision network and a Gaussian."""

from typing import Any

from ..models import BayesNet, DecisionNetwork, Gaussian
from ..models._checks import Table, refuse
from ._build import Number, as_numbers, binary, require_range

_NO_YES = "no", "yes"
_COMMUTE = {"S": (), "R": (), "J": ("S", "R"), "L": ("J",), "A": ("S",)}


def commute_network(
    p_storm: Number = 0.1,
    p_roadwork: Number = 0.2,
    p_jam: Table = ((0.1, 0.6), (0.7, 0.9)),
    p_late: Table = (0.05, 0.5),
    p_alert: Table = (0.02, 0.95),
) -> BayesNet:
    """A Bayesian network of a storm, roadwork, a traffic jam, lateness and a radio alert.

    The variables are S, R, J, L and A, each "no" or "yes".

    Args:
        p_storm: P(S).
        p_roadwork: P(R).
        p_jam: P(J) by `[S][R]`.
        p_late: P(L) by `[J]`.
        p_alert: P(A) by `[S]`.
    """
    cpt = _commute_tables((2,), p_storm, p_roadwork, p_jam, p_late, p_alert)
    return BayesNet(_COMMUTE, cpt, dict.fromkeys(_COMMUTE, _NO_YES))


def commute_decision(
    p_late: Table = ((0.05, 0.0, 0.0), (0.5, 0.1, 0.0)),
    utility: Table = ((0.0, -10.0), (-2.0, -12.0), (-6.0, -16.0)),
    *,
    p_storm: Number = 0.1,
    p_roadwork: Number = 0.2,
    p_jam: Table = ((0.1, 0.6), (0.7, 0.9)),
    p_alert: Table = (0.02, 0.95),
) -> DecisionNetwork:
    """The commute as a decision network: leave on time, leave early or stay home.

    The variables are S, R, J, the decision D, L and A. The keywords are as in `commute_network`.

    Args:
        p_late: P(L) by `[J][D]`.
        utility: The utility by `[D][L]`.
    """
    parents = {"S": (), "R": (), "J": ("S", "R"), "D": (), "L": ("J", "D"), "A": ("S",)}
    choices = "leave on time", "leave early", "stay home"
    return DecisionNetwork(
        parents,
        _commute_tables((2, 3), p_storm, p_roadwork, p_jam, p_late, p_alert),
        dict.fromkeys(_COMMUTE, _NO_YES) | {"D": choices},
        decision="D",
        utility={("D", "L"): utility},
    )


def coffee_machine(
    prior: Table = (0.8, 0.15, 0.05),
    p_slow: Table = (0.05, 0.7, 0.6),
    p_noise: Table = (0.1, 0.2, 0.8),
    p_weak: Table = (0.1, 0.6, 0.3),
) -> BayesNet:
    """A naive Bayes network of a coffee machine's condition and three symptoms.

    The condition C is "ok", "scale buildup" or "worn pump". The symptoms are slow flow F, loud
    noise N and weak taste W, and each `p_*` gives the chance of one by condition.
    """
    given = {"prior": prior, "p_slow": p_slow, "p_noise": p_noise, "p_weak": p_weak}
    prior, *chances = as_numbers(dict.fromkeys(given, (3,)), **given)
    symptoms = dict(zip("FNW", map(_yes_table, list(given)[1:], chances), strict=True))
    return BayesNet(
        dict.fromkeys(symptoms, "C"),
        {"C": prior, **symptoms},
        {"C": ("ok", "scale buildup", "worn pump"), **dict.fromkeys(symptoms, _NO_YES)},
    )


def commute_times(
    mean: Table = (35.0, 40.0), std: Table = (8.0, 10.0), rho: Number = 0.6
) -> Gaussian:
    """A Gaussian over the minutes of the "morning" and the "evening" commute.

    Args:
        mean: The mean of each.
        std: The standard deviation of each.
        rho: Their correlation.
    """
    mean, spread, correlation = as_numbers({"mean": (2,), "std": (2,)}, mean=mean, std=std, rho=rho)
    refuse(spread <= 0, lambda _: f"std must be positive, not {std}.")
    refuse(abs(correlation) >= 1, lambda: f"rho must be between -1 and 1, not {rho}.")
    shared = correlation * spread[0] * spread[1]
    cov = [[spread[0] ** 2, shared], [shared, spread[1] ** 2]]
    return Gaussian(mean, cov, ("morning", "evening"))


def _commute_tables(late: tuple[int, ...], *chances: Any) -> dict[str, Any]:
    """The table of each variable. `late` is the shape of `p_late`."""
    shapes = {"p_storm": (), "p_roadwork": (), "p_jam": (2, 2), "p_late": late, "p_alert": (2,)}
    numbers = as_numbers(shapes, **dict(zip(shapes, chances, strict=True)))
    return dict(zip(_COMMUTE, map(_yes_table, shapes, numbers), strict=True))


def _yes_table(name: str, chance: Any) -> Any:
    """The table of a variable that is "yes" with this chance."""
    require_range(name, chance)
    return binary(chance)
