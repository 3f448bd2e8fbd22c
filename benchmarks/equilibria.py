"""Lists of equilibria of public games, against Gambit's counts."""

import functools
import json

import jax

import admjax as adm

from ._race import models_folder, race


def main() -> None:
    """List each two-player file's extreme equilibria, and compare their number with Gambit's."""
    folder = models_folder()
    jax.config.update("jax_enable_x64", True)
    print("| File | Actions | Extreme equilibria | Gambit | Largest regret | Time |")
    print("|---" * 6 + "|")
    for name, entry in json.loads((folder / "expected.json").read_text())["files"].items():
        if name.endswith(".nfg") and entry["players"] == 2:
            game, count = adm.load(folder / name), entry["pygambit"]["extreme_equilibria_count"]
            ours = race({name: functools.partial(adm.games.nash_equilibria, game)}, 2)[name]
            regret = max(float(each.regret) for each in ours.result)
            if len(ours.result) != count or not regret < 1e-9:
                raise SystemExit(f"An answer is wrong: {name} has {count}, not {len(ours.result)}.")
            size = " x ".join(map(str, game.n_actions))
            cells = (
                name,
                size,
                len(ours.result),
                count,
                f"{regret:.0e}",
                f"{ours.seconds * 1e3:.2g} ms",
            )
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
