"""Ctrl-C stops a compiled loop, and the means of stopping it changes no result."""

import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from admjax._numerics.control import run_if
from admjax._numerics.xla.interrupts import FLAG_BYTES
from admjax._numerics.xla.stoppable import replay

# Each call would run for hours. The script says when one is compiled and under way.
SCRIPT = """
import signal, sys, threading, time
import jax, jax.numpy as jnp, admjax as adm
from admjax._numerics.xla import programs

signal.signal(signal.SIGINT, signal.default_int_handler)
key, lake, most = jax.random.key(0), adm.problems.frozen_lake(), 2**31 - 1
ring = adm.SparseMDP((jnp.arange(10**5)[:, None, None] + 1) % 10**5, jnp.ones((10**5, 1, 1)),
                     jnp.arange(10**5)[:, None] == 0, 0.9)

def solve(gamma):
    return adm.mdps.policy_evaluation(adm.replace(ring, gamma=gamma), jnp.zeros(10**5, int),
                                      horizon=most).value

calls = {
    "solve": lambda: solve(0.9),
    "batch": lambda: adm.batch(solve)(jnp.array([0.8, 0.9])),
    "learn": lambda: adm.learn(lake, adm.rl.QLearning(), key=key, steps=most, runs=64),
    "progress": lambda: adm.learn(lake, adm.RandomPolicy(), key=key, steps=most, runs=64,
                                  progress=True),
    "rollout": lambda: adm.rollout(ring, adm.RandomPolicy(), key=key, steps=most, episodes=256),
    "train": lambda: adm.policy_search.policy_gradient(lake, key=key, iterations=10**6, steps=99),
}
compiled = []
jax.monitoring.register_event_duration_secs_listener(lambda *event, **_: compiled.append(event))

def announce():
    while not (waiting and compiled and "backend_compile" in compiled[-1][0]):
        time.sleep(0.05)
    count = len(compiled)
    time.sleep(0.5)
    print("running", flush=True) if waiting and len(compiled) == count else announce()

def interruptibly(run, inner=programs.interruptibly):
    compiled.clear()
    waiting.append(run)
    try:
        return inner(run)
    finally:
        waiting.clear()

stopped, waiting, programs.interruptibly = 0, [], interruptibly
for name in sys.argv[1:]:
    threading.Thread(target=announce, daemon=True).start()
    try:
        jax.block_until_ready(calls[name]())
    except KeyboardInterrupt:
        stopped += 1
print(stopped, programs.jit(lambda n: jax.lax.fori_loop(0, n, lambda _, x: x + 1, 0))(10**5))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="It has no SIGINT for one process.")
@pytest.mark.parametrize(
    "calls",
    [
        ["learn"],
        pytest.param(
            ["solve", "batch", "progress", "rollout", "train"], marks=pytest.mark.thorough
        ),
    ],
)
def test_ctrl_c_ends_the_work_and_the_process_goes_on(calls):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SCRIPT, *calls], **pipes) as process:
        try:
            for _ in calls:
                assert process.stdout.readline() == "running\n", process.stderr.read()
                process.send_signal(signal.SIGINT)
            # A process cannot end while a program still runs.
            output, errors = process.communicate(timeout=300)
        finally:
            process.kill()
    assert (process.returncode, output) == (0, f"{len(calls)} 100000\n"), errors
    assert "Traceback" not in errors


def loops(x):
    """Every kind of loop, within every kind of call."""

    def halvings(x):
        return lax.while_loop(lambda c: c[0] > 1, lambda c: (c[0] / 2, c[1] + 1), (x, 0))[1]

    def step(carry, row):
        key, total = carry
        key, own = jax.random.split(key)
        counts = lax.cond(row > 2, jax.jit(jax.vmap(halvings)), lambda x: x.astype(int), x * row)
        total = run_if(row > 3, lambda total: total + halvings(total), total + counts.sum())
        return (key, total), (counts, own)

    first = jax.random.key(0), 0.0
    (_, total), (counts, keys) = lax.scan(step, first, jnp.arange(6.0), reverse=True)
    return total, counts, jax.random.key_data(keys)


def test_a_lowered_flag_changes_nothing_and_a_raised_one_ends_the_loops():
    x = jnp.array([0.5, 7.0, 1000.0])
    traced = jax.make_jaxpr(loops)(x)
    run = jax.jit(lambda flag: replay(flag, traced, x))
    for found, expected in zip(run(np.zeros(FLAG_BYTES, np.uint8)), jax.jit(loops)(x), strict=True):
        np.testing.assert_array_equal(found, expected)
    assert run(np.ones(FLAG_BYTES, np.uint8))[0] == 0
