"""How far to trust a run's time: the kind of run that it is, for which a chip's `time_range` gives the errors."""

from npusim.runner.plan import Plan, Step

SHORT_US = 25
"""A launch of less than this is short: fixed costs are much of it."""


def tiled_by_library(plan: Plan) -> bool:
    """Whether a real chip would run some step with tiles that a library or a compiler chose, and not as traced."""
    return any(map(_leaves_tiles_open, plan.steps))


def _leaves_tiles_open(step: Step) -> bool:
    given = (name for name, value in (step.keys.params or {}).items() if value is not None)
    is_tiled = any("tile" in name or name in ("block_q", "block_kv") for name in given)
    return step.keys.grid is not None or (step.built_in and not is_tiled)


def run_kind(by_library: bool, time_us: float, launches: int) -> str:
    """A key of `time_range`."""
    return f"{'library' if by_library else 'own'}_{'short' if time_us < SHORT_US * launches else 'long'}"
