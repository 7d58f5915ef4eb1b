"""What a front end hands to the runner: one launch, not yet traced."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from npusim.errors import Diagnostic, Site
from npusim.isa.program import CoreId, Launch, SyncRules
from npusim.isa.views import View
from npusim.lang.core import Core
from npusim.lang.operands import Operand

Hook = Callable[[Mapping[str, np.ndarray]], Mapping[str, Any]]


class Suggestion(NamedTuple):
    """A change in the user's own language, and the dotted keys of the launch that simulate it."""

    topic: str
    words: str
    keys: dict[str, Any]


@dataclass
class Job:
    """`body` runs once for each core, with a view of each GM tensor. The hooks take the tensors' values by name."""

    name: str
    tensors: dict[str, Operand]
    cores: list[CoreId]
    body: Callable[[Core, Mapping[str, View]], None]
    sync: Literal["auto", "manual"] | None = None
    params: dict[str, Any] = field(default_factory=dict)
    fixed: frozenset[str] = frozenset()
    """The parameters that the run file set, or that follow from its inputs."""
    inputs: frozenset[str] = frozenset()
    """The tensors that the kernel itself declares as inputs. They stay unchanged, unless a reference names them."""
    notes: list[str] = field(default_factory=list)
    """What the front end decided on the user's behalf."""
    prepare: Hook | None = None
    reference: Hook | None = None
    metrics: Hook | None = None
    rules: SyncRules = SyncRules()  # noqa: RUF009
    remarks: Callable[[], list[str]] = list
    """Once traced: more notes."""
    findings: Callable[[], list[Diagnostic]] = list
    """Once traced: the faults that the front end found itself, and went on after."""
    suggestions: Callable[[Launch], Iterator[Suggestion]] | None = None
    """What `explain` tries, where the user does not place buffers or flags."""
    constants: dict[str, int] = field(default_factory=dict)
    """Whole numbers that are no `params`, by the dotted keys that change them. `explain` varies those of tiles."""
    reword: Callable[[str], str] = str
    """Puts the text of a fault or of advice in the words of the user's language."""
    source_ops: Callable[[], Mapping[tuple[Site, str], int]] | None = None
    """Once traced: how often each op of the source ran, by its line and name, for `--lowering`."""
    candidates: Callable[[], Iterator[dict[str, Any]]] = lambda: iter(())
    """Settings of the other parameters that are worth trying, best guess first."""
