"""Compiled programs. The package compiles through these two names alone."""

import equinox as eqx
import jax

jit = jax.jit
filter_jit = eqx.filter_jit
