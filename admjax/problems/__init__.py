"""The catalogue: one constructor for each problem.

Probabilities, rewards and `gamma` may be traced, so `jit`, `vmap` and `grad` reach through every
constructor. Sizes and maps decide shapes, and are static.
"""

from ._chains import ergodic_river_swim, mountain_trail, river_swim
from ._episodic import cliff_walking, frozen_lake, grid_world, taxi, towpath
from ._hex import hex_world, straight_line_hex_world
from ._inventory import perishable_inventory
from ._park import park
from ._random import garnet, large_grid, random_mdp
from ._rooms import four_room, two_room
from ._small import delivery_drone, factory_machine, lake_single_owner, rover_grid, slip_grid

__all__ = [
    "cliff_walking",
    "delivery_drone",
    "ergodic_river_swim",
    "factory_machine",
    "four_room",
    "frozen_lake",
    "garnet",
    "grid_world",
    "hex_world",
    "lake_single_owner",
    "large_grid",
    "mountain_trail",
    "park",
    "perishable_inventory",
    "random_mdp",
    "river_swim",
    "rover_grid",
    "slip_grid",
    "straight_line_hex_world",
    "taxi",
    "towpath",
    "two_room",
]
