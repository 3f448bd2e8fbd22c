"""Models whose steps have durations, solved as ordinary ones (Puterman, chapter 11).

Where rates differ by 1e6, the values of states that swap quickly agree in all the digits of a
float32, and sweeps would need 1e7 steps. So the ordinary model is made and solved in float64 on the
host, through a callback if it is traced. The checks and the derivatives stay on the device.
"""

from .solving import semi_markov_occupancy, solve_semi_markov
