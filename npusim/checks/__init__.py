"""Whether a program is right under every timing that the hardware allows."""

from npusim.checks.redundancy import redundant_sync
from npusim.checks.survey import check

__all__ = ["check", "redundant_sync"]
