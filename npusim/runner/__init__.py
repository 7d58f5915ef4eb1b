"""From a run file to a result: `load_plan` reads it, `Plan.trace` builds the Program, and `execute` simulates it."""

from npusim.runner.execution import execute, run
from npusim.runner.plan import Plan, load_plan
from npusim.runner.result import Result

__all__ = ["Plan", "Result", "execute", "load_plan", "run"]
