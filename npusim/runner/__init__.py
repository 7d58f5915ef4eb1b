"""From a run file to a record: `load_plan` reads it, and `execute` traces and simulates it."""

from npusim.runner.execution import execute
from npusim.runner.plan import Plan, load_plan
from npusim.runner.record import Record

__all__ = ["Plan", "Record", "execute", "load_plan"]
