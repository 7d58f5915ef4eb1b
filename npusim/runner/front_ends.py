"""The keys of one launch choose a front end, which gives a Job."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path

from npusim.errors import Site, error
from npusim.files.documents import Locate
from npusim.files.schema import describe, validate
from npusim.frontends.python import kernel_job
from npusim.frontends.user_code import load_kernel
from npusim.hardware import Hardware
from npusim.kernels import builtin
from npusim.lang.job import Job
from npusim.lang.kernel import Kernel
from npusim.lang.operands import Outline
from npusim.lang.tensor_entry import TensorEntry
from npusim.runner.inputs import Given, read_values
from npusim.runner.runfile import LaunchKeys, TensorArgument, split_pto


def argument_files(keys: LaunchKeys, folder: Path, where: Locate) -> dict[str, Given]:
    """The values that `args` names files for."""
    return {
        argument.name: read_values(argument.name, argument.file, folder, where("args", position, "file"))
        for position, argument in _tensor_arguments(keys, where).items()
        if argument.file is not None
    }


def load_job(
    keys: LaunchKeys,
    hardware: Hardware,
    folder: Path,
    known: Mapping[str, Outline],
    outer: Mapping[str, TensorEntry],
    where: Locate,
) -> Job:
    """`known` outlines the launch's tensors whose values exist, and `outer` is what a chain declares for all steps."""
    if keys.streams is not None:
        _refuse(keys, ("kernel", "params", "cores", "args"), "'streams', which are the instructions themselves", where)
        return _stream_job(keys, hardware, known, outer, where)
    if keys.kernel is None:
        raise error("input", "there is nothing to run. Give 'kernel', 'streams' or 'steps'", where())
    if split_pto(keys.kernel):
        from npusim.frontends.pto.arguments import pto_job

        _refuse(keys, ("params", "tensors"), "a .pto kernel, which takes 'args'", where)
        return pto_job(keys, _tensor_arguments(keys, where), hardware, folder, known, where)
    _refuse(keys, ("args",), "a Python kernel, which takes 'params'", where)
    declared = {}
    for name, entry in (keys.tensors or {}).items():
        if entry.space != "gm":
            message = f"a Python kernel allocates on chip for itself, so '{name}' must be in gm"
            raise error("input", message, where("tensors", name, "space"))
        declared[name] = entry.operand(name in known)
    kernel = _python_kernel(keys.kernel, folder, where("kernel"))
    job = kernel_job(kernel, keys.params or {}, hardware, keys.cores, known, declared, where)
    return replace(job, sync="auto") if keys.sync == "auto" else job


def _refuse(keys: LaunchKeys, names: tuple[str, ...], other: str, where: Locate) -> None:
    for name in names:
        if getattr(keys, name):
            raise error("input", f"'{name}' does not go with {other}", where(name))


def _python_kernel(spec: object, folder: Path, site: Site) -> Kernel:
    if isinstance(spec, Kernel):
        return spec
    if callable(spec):
        raise error("input", f"{getattr(spec, '__name__', spec)} is not a kernel. Put @npu.kernel above it", site)
    if not isinstance(spec, str | PathLike):
        raise error("input", f"kernel must be a name, file.py:function or file.pto, but is {describe(spec)}", site)
    text = fspath(spec).strip()
    file, _, function = (text, "", "") if text.lower().endswith(".py") else text.rpartition(":")
    return load_kernel(folder / file.strip(), function.strip(), site) if file else builtin(text, site)


def _stream_job(
    keys: LaunchKeys, hardware: Hardware, known: Mapping[str, Outline], outer: Mapping[str, TensorEntry], where: Locate
) -> Job:
    from npusim.frontends.streams.reader import stream_job

    entries = {**outer, **(keys.tensors or {})}
    job = stream_job(entries, keys.streams or {}, hardware, where)
    tensors = {name: entry.operand(name in known) for name, entry in entries.items() if entry.space == "gm"}
    return replace(job, tensors=tensors, sync=keys.sync or "auto")


def _tensor_arguments(keys: LaunchKeys, where: Locate) -> dict[int, TensorArgument]:
    found: dict[int, TensorArgument] = {}
    for position, argument in enumerate(keys.args or []):
        if isinstance(argument, Mapping):
            tensor = validate(TensorArgument, argument, where, ("args", position))
            if any(tensor.name == other.name for other in found.values()):
                raise error("input", f"two arguments are named '{tensor.name}'", where("args", position))
            found[position] = tensor
    return found
