"""Which equation the values satisfy."""

from .expected import ExpectedBackup
from .robust import RobustBackup
