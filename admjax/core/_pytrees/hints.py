"""Annotations for what a type checker cannot work out from a call."""

from typing import Any, TypeAlias

# Stands for `None` where the caller knows that there is a value, as in the actions of a recorded
# rollout. Editors still complete the other type of the union, and ask for no test of `None`.
MaybeNone: TypeAlias = Any
