"""Methods that follow a gradient, with or without a critic (book, chapters 12 and 13)."""

from .ppo import PPO
