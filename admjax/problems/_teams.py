"""Problems in which several players each see a part of the state."""

import itertools
from collections.abc import Sequence

import numpy as np

from ..models import POMG, DecPOMDP
from ._build import Number, as_numbers, binary, require_range, vector, where
from ._hex import DIRECTIONS, MAPS, movement, neighbours


def multicaregiver(
    r_hungry: Number = -10.0,
    r_feed: Sequence[Number] = (-2.5, -5.0),
    r_sing: Sequence[Number] = (-0.5, -0.25),
    p_become_hungry: Number = 0.5,
    p_cry_hungry: Number = 0.9,
    p_cry_sated: Number = 0.0,
    p_cry_hungry_sing: Number = 0.9,
    p_cry_sated_sing: Number = 0.0,
    gamma: Number = 0.9,
) -> POMG:
    """Two caregivers of a crying baby, who would each rather the other fed it (book, appendix F).

    The baby is sated after either one feeds it. Both hear the same thing.

    Args:
        r_hungry: What each gets while the baby is hungry.
        r_feed: What each gets for feeding.
        r_sing: What each gets for singing.
        p_become_hungry: The chance that a sated baby who is not fed turns hungry.
        p_cry_hungry: The chance that a hungry baby cries.
        p_cry_sated: The chance that a sated one does.
        p_cry_hungry_sing: `p_cry_hungry` when either sings.
        p_cry_sated_sing: `p_cry_sated` when either sings.
        gamma: The discount.

    Example:
        >>> import admjax as adm
        >>> adm.problems.multicaregiver().R[:, 1, 2, 0].tolist()
        [-10.0, -15.0]
    """
    hunger, feed, sing, discount, p_hunger, *p_cries = as_numbers(
        {"r_feed": (2,), "r_sing": (2,)},
        r_hungry=r_hungry,
        r_feed=r_feed,
        r_sing=r_sing,
        gamma=gamma,
        p_become_hungry=p_become_hungry,
        p_cry_sated=p_cry_sated,
        p_cry_hungry=p_cry_hungry,
        p_cry_sated_sing=p_cry_sated_sing,
        p_cry_hungry_sing=p_cry_hungry_sing,
    )
    actions = np.indices((3, 3))
    fed, sung = (actions == 0).any(0), (actions == 1).any(0)
    hungry = where(fed[None], 0, vector(p_hunger, 1)[:, None, None])
    cries = vector(*p_cries).reshape(2, 2)[sung.astype(int)][..., None]
    heard = where(np.array([[[[True, False]]]]), cries, 1 - cries)
    efforts = vector(feed, sing, 0 * feed)[actions, np.arange(2)[:, None, None]]
    return POMG(
        binary(hungry).astype(discount.dtype),
        (efforts[:, None] + vector(0, hunger)[None, :, None, None]).astype(discount.dtype),
        heard[..., None] * np.eye(2, dtype=bool)[None, None, None],
        discount,
        states=("sated", "hungry"),
        actions=[("feed", "sing", "ignore")] * 2,
        observations=[("crying", "quiet")] * 2,
    )


def lost_hiker(
    accuracy: Number = 0.8,
    r_together: Number = 20.0,
    r_alone: Number = 5.0,
    r_wrong: Number = -10.0,
    r_listen: Number = -1.0,
    gamma: Number = 0.9,
) -> DecPOMDP:
    """Two rescuers who cannot talk listen for a hiker, and do best to search one valley together.

    They hear something only if both listen. After any search, a new hiker is lost in either valley.

    Args:
        accuracy: The chance that a listener hears the right side, independently of the other.
        r_together: What the team gets if both search the hiker's valley.
        r_alone: What it gets if one does.
        r_wrong: What it gets for each who searches the empty valley.
        r_listen: What it gets for each who listens.
        gamma: The discount.

    Example:
        >>> import admjax as adm
        >>> adm.problems.lost_hiker().R[0, 0].tolist()
        [[-2.0, 4.0, -11.0], [4.0, 20.0, -5.0], [-11.0, -5.0, -20.0]]
    """
    accuracy, together, alone, wrong, listen, discount = as_numbers(
        accuracy=accuracy,
        r_together=r_together,
        r_alone=r_alone,
        r_wrong=r_wrong,
        r_listen=r_listen,
        gamma=gamma,
    )
    require_range("accuracy", accuracy)
    state, first, second = np.indices((2, 3, 3))
    listeners, finders = (1 * (first == a) + (second == a) for a in (0, state + 1))
    R = vector(0, alone, together)[finders] + listen * listeners + wrong * (2 - listeners - finders)
    quiet, same = listeners == 2, np.eye(2, dtype=bool)
    hears = where(same, accuracy, 1 - accuracy)
    both = hears[:, :, None] * hears[:, None]
    return DecPOMDP(
        np.where(quiet[..., None], same[:, None, None], 0.5).astype(discount.dtype),
        R.astype(discount.dtype),
        where(quiet[0, :, :, None, None, None], both[None, None], 0.25),
        discount,
        states=("left", "right"),
        actions=[("listen", "search left", "search right")] * 2,
        observations=[("left", "right")] * 2,
    )


def collaborative_predator_prey(
    layout: str = "standard",
    p_intended: Number = 0.7,
    r_capture: Number = 10.0,
    r_step: Number = -1.0,
    gamma: Number = 0.95,
) -> DecPOMDP:
    """Two predators, who see only the tiles beside them, hunt a prey on a hexagonal map.

    A state is the tile of each predator and then of the prey. A predator on the prey's tile stays,
    and the prey reappears anywhere. Otherwise the prey picks evenly among its own tile and the free
    ones beside it. The three move independently, and `T` is kept as those three factors.

    Args:
        layout: The map: `"standard"` with 12 tiles, `"ring"` with 6 or `"triangle"` with 3.
        p_intended: The chance of the chosen direction. The two beside it share the rest.
        r_capture: What the team gets in a state where either predator is on the prey's tile.
        r_step: What it gets in any other.
        gamma: The discount.

    Example:
        >>> import admjax as adm
        >>> adm.problems.collaborative_predator_prey()
        DecPOMDP(1728 states, 6 x 6 actions, 2 x 2 observations, gamma=0.95)
    """
    p_intended, capture, step, discount = as_numbers(
        p_intended=p_intended, r_capture=r_capture, r_step=r_step, gamma=gamma
    )
    slip, dtype = movement(layout, p_intended).astype(discount.dtype), discount.dtype
    on = np.eye(len(slip), dtype=bool)
    near = on | on[neighbours(layout)].any(1)
    first, second, prey = np.indices((len(slip),) * 3).reshape(3, -1)
    captured = (first == prey) | (second == prey)
    moves = [where((x == prey)[:, None, None], on[x, None], slip[x]) for x in (first, second)]
    open_tiles = captured[:, None] | (near[prey] & ~on[first] & ~on[second])
    flight = (open_tiles / open_tiles.sum(1, keepdims=True)).astype(dtype)
    sights = [np.stack([near[x, prey], ~near[x, prey]], 1) for x in (first, second)]
    return DecPOMDP(
        {
            "predator 0": moves[0][:, :, None],
            "predator 1": moves[1][:, None],
            "prey": flight[:, None, None],
        },
        where(np.tile(captured[:, None, None], (6, 6)), capture, step),
        np.broadcast_to(sights[0][:, :, None] & sights[1][:, None], (6, 6, len(prey), 2, 2)),
        discount,
        states=itertools.product(MAPS[layout], repeat=3),
        actions=[DIRECTIONS] * 2,
        observations=[("prey", "nothing")] * 2,
    )
