"""Decision making under uncertainty in JAX.

The public names are listed in `__init__.pyi`; each loads on first use.
"""

from ._numerics.exports import attach as _attach

_load, __dir__, __all__ = _attach(__name__, __file__)


def __getattr__(name: str) -> object:
    if name in __all__:
        return _load(name)
    from pathlib import Path

    # Reading the packages' lists of names imports none of them.
    stubs = sorted(Path(__file__).parent.glob("*/__init__.pyi"))
    homes = [stub.parent.name for stub in stubs if f" as {name}\n" in stub.read_text("utf-8")]
    places = " or ".join(f"admjax.{home}.{name}" for home in homes if home in __all__)
    raise AttributeError(f"admjax has no attribute {name!r}.{places and f' Use {places}.'}")
