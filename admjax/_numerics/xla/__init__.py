"""All that depends on XLA, on a backend, or on the parts of JAX that are not stable."""
