"""Optimal joint plans of the standard Dec-POMDPs, against their published values.

The files are the MADP toolbox's. The optima are undiscounted, whatever the files say.
"""

import jax

import admjax as adm

from ._race import models_folder, timed

TARGET_SECONDS = 60
OPTIMA = {
    "dectiger": {5: 7.026451, 6: 10.381625},
    "broadcastChannel": {10: 9.29},
    "recycling": {5: 16.486},
    "GridSmall": {4: 2.241577, 5: 2.970496},
    "boxPushingUAI07": {3: 66.081, 4: 98.593613},
}


def main() -> None:
    """Time one solve of each, and check it against the published optimum."""
    folder = models_folder() / "dpomdp"
    jax.config.update("jax_enable_x64", True)
    solve = adm.games.multiagent_a_star
    print("| Problem | Horizon | Value | Published | Error bound | Time | Target |")
    print("|---" * 7 + "|")
    for name, optima in OPTIMA.items():
        team = adm.load(folder / f"{name}.dpomdp", gamma=1)
        for horizon, optimum in optima.items():
            seconds, found = timed(lambda team=team, horizon=horizon: solve(team, horizon=horizon))
            if abs(float(found.value) - optimum) > 1e-6:
                raise SystemExit(f"An answer is wrong: {name} at {horizon} gives {found.value}.")
            target = f"{TARGET_SECONDS} s{', missed' * (seconds > TARGET_SECONDS)}"
            cells = name, horizon, f"{found.value:.6f}", optimum, f"{found.error_bound:.0e}"
            print(f"| {' | '.join(map(str, cells))} | {seconds:.2g} s | {target} |", flush=True)


if __name__ == "__main__":
    main()
