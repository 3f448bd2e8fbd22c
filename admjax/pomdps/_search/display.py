"""Both bounds on standard error, as they tighten."""

import math
from types import TracebackType
from typing import Self

_QUIET_SECONDS = 0.5


class Display:
    """One line that a terminal or a notebook rewrites. A log gets ever fewer lines."""

    def __init__(self, shown: bool) -> None:
        self.live, self.due = None, 0.0 if shown else math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self.live is not None:
            self.live.stop()

    def update(self, seconds: float, lower: float, upper: float) -> None:
        if seconds < self.due:
            return
        from rich.console import Console
        from rich.live import Live

        line = f"{seconds:7.1f} s  lower {lower:.7g}  upper {upper:.7g}  gap {upper - lower:.3g}"
        if self.live is not None:
            self.live.update(line, refresh=True)
        elif not (
            (console := Console(stderr=True, highlight=False)).is_terminal or console.is_jupyter
        ):
            console.print(line)
            self.due = max(1.5 * seconds, seconds + _QUIET_SECONDS)
        elif seconds > _QUIET_SECONDS:
            self.live = Live(
                line, console=console, auto_refresh=False, transient=True, redirect_stdout=False
            )
            self.live.start(refresh=True)
