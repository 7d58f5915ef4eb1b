"""Values: NumPy on the real bytes of every buffer."""

from npusim.values.machine import Machine

__all__ = ["Machine"]
