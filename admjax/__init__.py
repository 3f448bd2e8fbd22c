"""Decision making under uncertainty in JAX.

The public names are listed in `__init__.pyi`; each loads on first use.
"""

import lazy_loader as _lazy_loader

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
