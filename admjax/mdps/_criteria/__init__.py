"""What is optimised, and the proof that an answer is close to it."""

from .average.criterion import Average
from .base import Settings
