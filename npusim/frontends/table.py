"""The table of front ends. A row is chosen by a launch's keys and its file's suffix, and imported only then."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from npusim.errors import error
from npusim.files.documents import Locate
from npusim.frontends import ascendc, pto, python, streams, triton
from npusim.frontends.args import CommonKeys, TensorEntry, split_kernel
from npusim.hardware import Hardware
from npusim.lang.job import Job
from npusim.lang.operands import ArraySpec
from npusim.timing.memory import CacheState


class FrontEnd(NamedTuple):
    """A folder whose `__init__.py` has the model `keys`, and whose `job.py` has `load(keys, context) -> Job`."""

    keys: type[CommonKeys]
    title: str
    chosen_by: str
    """The key that a launch must have."""
    suffixes: tuple[str, ...] = ()
    """Its kernel's file must end in one of these, if there are any."""
    runs_alone: bool = False
    """Whether such a file may stand in place of a run file."""
    paths: tuple[str, ...] = ()
    """Its own keys that hold a list of files or folders."""


FRONT_ENDS = (
    FrontEnd(streams.Keys, "'streams', which are the instructions themselves", "streams"),
    FrontEnd(triton.Keys, "a Triton kernel, whose 'grid' decides the cores", "grid"),
    FrontEnd(pto.Keys, "a .pto kernel, which takes 'args'", "kernel", (".pto",), runs_alone=True),
    FrontEnd(
        ascendc.Keys, "an Ascend C kernel, which takes 'args'", "kernel", (".cpp", ".cc", ".asc"), paths=("include",)
    ),
    FrontEnd(python.Keys, "a Python kernel, which takes 'params'. A Triton kernel needs a 'grid'", "kernel"),
)
"""The first row that fits is taken."""


class LaunchKeys(*(row.keys for row in FRONT_ENDS)):  # type: ignore[misc]
    """What describes one launch."""


class Context(NamedTuple):
    """What a front end is given besides its keys."""

    hardware: Hardware
    folder: Path
    """What the run file's paths are relative to."""
    where: Locate
    """The line of one of the launch's keys."""
    args: list[Any]
    """As `read_args` gives them."""
    known: Mapping[str, ArraySpec]
    """The launch's tensors whose values exist."""
    outer: Mapping[str, TensorEntry]
    """The tensors that a chain declares for all its steps."""
    params: Mapping[str, Any] = {}
    """A Triton kernel's keyword arguments, as `read_args` gives them."""
    file_types: Mapping[str, str] = {}
    """NumPy's name for the type of each given array, of which `known` has the nearest that most kernels take."""
    l2: CacheState = "cold"
    """What the launch finds in L2."""


def choose(keys: Mapping[str, Any]) -> FrontEnd | None:
    file = split_kernel(keys.get("kernel"))[0].lower()
    fitting = (row for row in FRONT_ENDS if keys.get(row.chosen_by) is not None and file.endswith(row.suffixes or ""))
    return next(fitting, None)


def load_job(keys: LaunchKeys, context: Context) -> Job:
    """Hand a launch to its front end. The run file's `sync` overrides the front end's."""
    row = choose(dict(keys))
    if row is None:
        raise error("input", "there is nothing to run. Give 'kernel', 'streams' or 'steps'", context.where())
    for name in LaunchKeys.model_fields:
        if getattr(keys, name) and name not in row.keys.model_fields:
            raise error("input", f"'{name}' does not go with {row.title}", context.where(name))
    job: Job = import_module(f"{row.keys.__module__}.job").load(keys, context)
    job.sync = keys.sync or job.sync
    return job
