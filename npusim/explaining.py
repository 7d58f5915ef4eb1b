"""`npusim.explain` and `npusim.compare`, and their answers, which can print and show themselves."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from npusim.analysis.explanation import Comparison, Explanation
from npusim.analysis.sensitivity import Sensitivity
from npusim.analysis.sensitivity import sensitivity as find_sensitivity
from npusim.errors import error
from npusim.files.documents import Document
from npusim.report.explanation import comparison_text, explanation_text
from npusim.report.text import Displayed
from npusim.result import Result, run
from npusim.runner.execution import Progress
from npusim.runner.plan import load_plan
from npusim.runner.sources import Source, load_document, source_name


def explain(
    source: Source,
    *,
    overrides: Mapping[str, Any] | None = None,
    timing_only: bool = False,
    advice: bool = True,
    sensitivity: bool = False,
    progress: Progress | None = None,
) -> "Explained":
    """Say where a run's cycles go. `advice` tries changes to the kernel, and `sensitivity` changes to the chip."""
    if isinstance(source, Result):
        raise error("input", "explain runs a program again with changes, so give it the run file or dict, not a Result")
    document = load_document(source, overrides)
    return explained(run(document, timing_only=timing_only, progress=progress), document, advice, sensitivity, progress)


def explained(
    result: Result, document: Document, advice: bool, sensitivity: bool, progress: Progress | None
) -> "Explained":
    rebuild = partial(load_plan, document)
    why = Explained(result, rebuild if advice else None, progress)
    if sensitivity:
        why.sensitivity = [] if result.failed else find_sensitivity(result, rebuild, progress)
    return why


def compare(
    a: Source | Result,
    b: Source | Result | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    overrides_b: Mapping[str, Any] | None = None,
    timing_only: bool = False,
    progress: Progress | None = None,
) -> "Compared":
    """Say why two runs, or two Results, take different times. Without `b`, it is `a` again with `overrides_b`."""

    def result_of(source: Source | Result, keys: Mapping[str, Any]) -> Result:
        if not isinstance(source, Result):
            return run(source, overrides=keys, timing_only=timing_only, progress=progress)
        if keys:
            raise error("input", "a Result has already run. To override its keys, give its run file or dict")
        return source

    b, both = a if b is None else b, dict(overrides or {})
    compared = Compared(result_of(a, both), result_of(b, both | dict(overrides_b or {})))
    compared.names = source_name(a, compared.a.steps[0].name), source_name(b, compared.b.steps[0].name)
    return compared


class Explained(Displayed, Explanation):
    """The outcome of `npusim.explain`: its `result`, `bottleneck`, `advice` and `sensitivity`, and `to_dict()`."""

    sensitivity: list[Sensitivity] | None = None

    @property
    def result(self) -> Result:
        assert isinstance(self.record, Result)
        return self.record

    def to_dict(self) -> dict[str, Any]:
        rows = self.sensitivity
        return super().to_dict() | ({} if rows is None else {"sensitivity": [each._asdict() for each in rows]})

    def summary(self) -> str:
        return explanation_text(self, self.sensitivity or ())


class Compared(Displayed, Comparison):
    """The outcome of `npusim.compare`: the Results `a` and `b`, and `to_dict()`."""

    names = ("", "")

    def summary(self) -> str:
        return comparison_text(self, self.names)
