"""What every instruction tells the rest of the simulator: what it touches, computes and costs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import fields, replace
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from npusim.errors import NpusimError, Site, error
from npusim.hardware import load_hardware, preset_names
from npusim.hardware.model import Hardware
from npusim.isa.views import View

PIPES = ("s", "mte1", "mte2", "mte3", "m", "v", "fix")
SCALAR = PIPES.index("s")
PIPES_OF = {"cube": ("s", "mte1", "mte2", "mte3", "m", "fix"), "vector": ("s", "mte2", "mte3", "v"), "core": PIPES}
SPACES_OF = {
    "cube": ("gm", "l1", "l0a", "l0b", "l0c", "bt", "fb"),
    "vector": ("gm", "ub"),
    "core": ("gm", "l1", "l0a", "l0b", "l0c", "bt", "fb", "ub"),
}
OTHER_UNITS = (
    'A kernel chooses its cores with units="vector", "cube" or "mixed"; a stream file, by its streams\' names.'
)


class Register(NamedTuple):
    """A register of the Scalar unit."""

    name: str


class Immediate(NamedTuple):
    """Stands for a number that may change from run to run: this one of those that lie beside the stream."""

    slot: int


Operand = View | Register | Immediate | float


class Cost(NamedTuple):
    """An instruction holds its pipe for `hold` cycles, and its results are complete `latency` cycles after that."""

    hold: float
    latency: float = 0
    bank_conflicts: float = 0  # the part of `hold` that they cause


class CoreState(Protocol):
    """One core's values, as an instruction sees them."""

    chip: Hardware

    def read(self, view: View) -> np.ndarray:
        """The values, in the view's shape. They may alias the buffer."""

    def write(self, view: View, values: Any, mode: str = "rint", saturate: bool | None = None) -> None:
        """Round the values to the view's type and store them."""

    def read_codes(self, view: View) -> np.ndarray:
        """The raw bits, one array element for each of the view's."""

    def write_codes(self, view: View, codes: Any) -> None: ...

    def copy(self, dst: View, src: View) -> None:
        """Move the codes from one view to another."""

    def read_wide(self, view: View) -> np.ndarray:
        """The values of an operand of the Cube, in fp32."""

    def read_side(self, view: View) -> np.ndarray:
        """What the side buffer of L0A or L0B holds for each element: its MX scale's code, or its sparse index."""

    def write_side(self, view: View, codes: np.ndarray) -> None: ...

    def scalar(self, operand: Register | Immediate | float) -> Any: ...

    def set_register(self, register: Register, value: Any) -> None: ...


class Instruction(ABC):
    """A machine instruction: a dataclass, whose fields are the arguments of the kernel-language call named `op`.

    A GM operand is held as a form, at offset 0. Where it lies each time is in the stream's `places`. Its `elements` do
    the same for a scalar access to UB, and its `immediates` for numbers.
    """

    op: ClassVar[str]
    is_sync: ClassVar[bool] = False
    __dataclass_fields__: ClassVar[dict[str, Any]]
    # Fields of the instructions that take them:
    peer: int | None = None  # which of a group's vector cores it reaches
    atomic: str | None = None  # how a store combines with what GM holds
    unit_flag: int = 0

    def __post_init__(self) -> None:
        self.pipe = "s"
        self.site = Site("", 0)
        self.callers: tuple[Site, ...] = ()  # the user's lines that led to `site`, nearest first
        self.word: str | None = None  # what the user's language calls it, such as DeQue
        self.region: str | None = None
        self.part = 0  # 0 for the first of the instructions that one call became
        self.element_beside = False  # its view is a form, and `Launch.addressed` has the true one
        self.automatic = False  # inserted by automatic sync

    def __repr__(self) -> str:  # one for all, since `dataclass` compiles each of its own when npusim starts
        return f"{type(self).__name__}({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in fields(self))})"

    @property
    @abstractmethod
    def reads(self) -> tuple[View, ...]:
        """The views whose values it uses."""

    @property
    @abstractmethod
    def writes(self) -> tuple[View, ...]:
        """The views that hold its results."""

    @property
    def name(self) -> str:
        """What to call it in a message."""
        return self.word or self.op

    @property
    def spoils(self) -> tuple[View, ...]:
        """Bytes that are overwritten with nothing that a program may rely on."""
        return ()

    @property
    def gm(self) -> View | None:
        """The one operand in GM, if any."""
        return next((view for view in (*self.writes, *self.reads) if view.space == "gm"), None)

    @abstractmethod
    def bind(self, chip: Hardware, kind: str) -> None:
        """Choose the pipe, and refuse what this chip or this kind of core cannot do."""

    def check_place(self, chip: Hardware, place: View) -> None:  # noqa: B027
        """Refuse a GM operand for where it lies, which `bind` does not see."""

    @abstractmethod
    def cost(self, chip: Hardware) -> Cost:
        """The time taken with no other core in the way."""

    @abstractmethod
    def execute(self, memory: CoreState) -> None:
        """Compute the values."""

    def part_behind(self, source: View, result: View, index: tuple[int, ...]) -> tuple[int | slice, ...] | None:
        """The part of a source that `result[index]` comes from, for a class that `values/sources.py` does not know."""
        return None

    def needs_barrier(self, chip: Hardware) -> bool:
        """Whether this can overtake an earlier instruction of its own pipe that touches the same bytes."""
        return self.pipe in chip.sync.unordered_pipes

    def arguments(self) -> dict[str, Any]:
        """The arguments of the call that gives this instruction, defaults aside."""
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}

    @property
    def has_immediates(self) -> bool:
        return any(isinstance(value, Immediate) for value in self.arguments().values())

    def mapped(self, kind: type, change: Callable[[Any], Any]) -> Self:
        """A copy in which each operand of this class is changed."""

        def changed(value: Any) -> Any:
            if isinstance(value, kind):
                return change(value)
            return tuple(map(changed, value)) if type(value) is tuple else value

        new = replace(self, **{field.name: changed(getattr(self, field.name)) for field in fields(self)})
        for name in ("pipe", "site", "callers", "word", "region", "part", "element_beside", "automatic"):
            setattr(new, name, getattr(self, name))
        return new

    def at_element(self, element: View) -> Self:
        """A copy of a scalar access that holds the element of one run."""
        new = self.mapped(View, lambda _: element)
        new.element_beside = False
        return new

    def with_immediates(self, numbers: tuple[float, ...]) -> Self:
        """A copy that holds the numbers of one run."""
        return self.mapped(Immediate, lambda immediate: numbers[immediate.slot])


def require_alignment(view: View, alignment: int, what: str) -> None:
    """Refuse a view that starts, or has a row that starts, off the boundary."""
    if view.address % alignment:
        raise error(
            "alignment",
            f"{view} starts at byte {view.address}, but {what} needs a multiple of {alignment} bytes",
        )
    if view.layout == "nd":
        for extent, stride in sorted(view.axes, key=lambda axis: axis[1]):
            if extent > 1 and stride > 1 and stride * view.dtype.bits % 256:
                raise error(
                    "alignment",
                    f"the rows of {view} are {view.dtype.nbytes(stride)} bytes apart, "
                    f"but {what} needs a multiple of 32 bytes",
                )


def require_space(view: object, spaces: tuple[str, ...], what: str) -> None:
    if not isinstance(view, View):
        raise error("input", f"{what} must be a tensor or a slice of one, not {view!r}")
    if view.space not in spaces:
        raise error("unsupported", f"{what} must be in {' or '.join(map(str.upper, spaces))}, not {view}")


def require_scalar(value: Any, what: str) -> None:
    if not isinstance(value, Register | Immediate | Real):
        advice = ". Load an element into a register first" if isinstance(value, View) else ""
        raise error("input", f"{what} must be a number or a register, not {value!r}{advice}")


def lacking(chip: Hardware, what: str, has: Callable[[Hardware], object], remedy: str = "") -> NpusimError:
    """The refusal of something that a chip lacks, naming the presets that have it."""
    others = [name for name in preset_names() if has(load_hardware(name))]
    subject = f"this variant of {chip.name}" if chip.name in others else chip.name
    sentences = [f"{subject} has no {what}.", remedy, f"These have: {', '.join(others)}." if others else ""]
    return error("unsupported", " ".join(filter(None, sentences)))
