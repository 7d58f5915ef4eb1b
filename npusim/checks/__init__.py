"""Whether a program is right under every timing that the hardware allows."""

from npusim.checks.checker import Checker, check, redundant_sync

__all__ = ["Checker", "check", "redundant_sync"]
