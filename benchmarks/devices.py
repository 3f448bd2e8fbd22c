"""The memory that each device needs, on virtual CPU devices.

The figures are the compiler's allocations for one device: arguments, scratch space and results.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import admjax as adm

COUNTS = 1, 2, 4, 8


def megabytes(function: Callable[..., Any], *arguments: Any) -> float:
    use = jax.jit(function).lower(*arguments).compile().memory_analysis()
    parts = use.argument_size_in_bytes, use.temp_size_in_bytes, use.output_size_in_bytes
    return (sum(parts) - use.alias_size_in_bytes) / 1e6


def solving(problem: adm.FiniteProblem, **options: Any) -> Callable[[Mesh | None], float]:
    def measure(mesh: Mesh | None) -> float:
        model = problem
        if mesh is not None and isinstance(model, adm.SparseMDP):
            # Outside `jit`, `solve` sends the tables out like this itself.
            rows = NamedSharding(mesh, PartitionSpec("devices"))
            model = eqx.tree_at(
                lambda m: (m.successors, m.probs, m.rewards),
                model,
                replace_fn=lambda table: jax.device_put(table, rows),
            )
        # As a constant, gamma tells the solver the criterion, as it does outside `jit`.
        return megabytes(
            lambda m: adm.solve(
                eqx.tree_at(lambda m: m.gamma, m, problem.gamma), mesh=mesh, **options
            ),
            model,
        )

    return measure


def recording(mesh: Mesh | None) -> float:
    lake, options = adm.problems.frozen_lake(), {"steps": 100, "episodes": 100_000, "record": True}
    return megabytes(
        lambda key: adm.rollout(lake, adm.RandomPolicy(), key=key, mesh=mesh, **options),
        jax.random.key(0),
    )


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", max(COUNTS))
    jax.config.update("jax_enable_x64", True)
    garnet = adm.problems.garnet(jax.random.key(0), 400_000, 8, 8)
    inventory = adm.problems.perishable_inventory
    workloads = {
        "Garnet, 400,000 states": solving(garnet),
        "The same, 50 steps": solving(garnet, horizon=50),
        "The same, average reward": solving(garnet, average=True),
        "Inventory, 1,000,000 states": solving(inventory()),
        "Inventory, 531,441 states (uneven)": solving(inventory(max_order=8)),
        "100,000 recorded episodes": recording,
    }
    meshes = [None, *(Mesh(jax.devices()[:count], ("devices",)) for count in COUNTS[1:])]
    print(f"| MB per device | {' | '.join(map(str, COUNTS))} |\n{'|---' * (len(COUNTS) + 1)}|")
    for name, measure in workloads.items():
        print(f"| {name} | {' | '.join(f'{measure(mesh):.0f}' for mesh in meshes)} |", flush=True)


if __name__ == "__main__":
    main()
