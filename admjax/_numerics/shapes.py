"""chex, for assertions about shapes. It is slow to import, so it loads at the first trace."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    import chex
else:
    chex = lazy_loader.load("chex")

__all__ = ["chex"]
