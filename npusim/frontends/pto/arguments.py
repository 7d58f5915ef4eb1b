"""The `args` of a run file, matched with the arguments of a `.pto` entry function."""

import json
import re
from collections.abc import Mapping
from os import fspath
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from npusim.dtypes import DType, as_dtype
from npusim.errors import NpusimError, Site, error
from npusim.files.documents import Locate
from npusim.files.schema import describe
from npusim.frontends.pto.arithmetic import convert, is_float
from npusim.frontends.pto.channel_ops import ring_bytes
from npusim.frontends.pto.kernel import Argument, PtoKernel, load_module
from npusim.frontends.pto.module import IDENTITIES, Parameter
from npusim.frontends.pto.types import PointerType, ScalarType, TileType, WindowType
from npusim.hardware import Hardware
from npusim.isa.layouts import ceil_div
from npusim.lang.job import Job
from npusim.lang.operands import Input, Operand, Outline, Output, Workspace
from npusim.runner.runfile import LaunchKeys, TensorArgument, split_pto


def pto_job(
    keys: LaunchKeys,
    declared: Mapping[int, TensorArgument],
    hardware: Hardware,
    folder: Path,
    known: Mapping[str, Outline],
    where: Locate,
) -> Job:
    """`declared` holds the entries of `args` that are tensors, and `known` outlines those whose values exist."""
    file, function = split_pto(keys.kernel) or (fspath(keys.kernel), None)
    module = load_module(folder / file, where("kernel"))
    entry = module.entry(function)
    parameters, args = entry.parameters, keys.args or []
    needed = max((at + 1 for at, parameter in enumerate(parameters) if parameter.name not in IDENTITIES), default=0)
    for parameter in parameters:
        if isinstance(parameter.type, TileType):
            message = f"{entry.name} cannot be launched: its argument {parameter.name} is a tile"
            raise error("input", message, entry.functions[0].site)

    def template(reason: str, site: Site) -> NpusimError:
        blank = PtoKernel(module, entry, [None] * len(parameters), hardware, keys.cores)
        return error("input", f"{reason}. Complete this run file:\n\n{_run_file(blank, keys, needed)}", site)

    if keys.args is None and any(isinstance(parameter.type, ScalarType) for parameter in parameters[:needed]):
        raise template(f"{entry.name} needs values for its scalar arguments", entry.functions[0].site)
    if keys.args is not None and not needed <= len(args) <= len(parameters):
        raise template(f"{entry.name} takes {needed} arguments, but 'args' has {len(args)}", where("args"))
    scalars = [
        _scalar(parameter, args[at] if at < len(args) else None, where("args", at))
        for at, parameter in enumerate(parameters)
    ]
    kernel = PtoKernel(module, entry, scalars, hardware, keys.cores)
    arguments: list[Argument] = list(scalars)
    tensors: dict[str, Operand] = {}
    for at in kernel.survey.buffers:
        argument = declared.get(at) or TensorArgument(name=_name(parameters[at]))
        outline = known.get(argument.name)
        shape = argument.shape or (outline and outline.shape) or _static_shape(kernel, at)
        if not shape:
            site = where("args", at) if keys.args else kernel.site
            raise template(f"the size of '{argument.name}' does not follow from the kernel", site)
        tensors[argument.name] = _operand(kernel, at, argument, shape, outline is not None, where("args", at))
        arguments[at] = argument.name
    return kernel.job(arguments, tensors, keys.sync)


def _name(parameter: Parameter) -> str:
    return re.sub(r"^%(?=\d)", "arg", parameter.name).removeprefix("%")


def _dtype(kernel: PtoKernel, at: int) -> DType:
    kind = kernel.entry.parameters[at].type
    assert isinstance(kind, PointerType | WindowType), "scalars have no buffer, and tiles were refused"
    return kind.dtype


def _scalar(parameter: Parameter, value: Any, site: Site) -> int | float | None:
    if not isinstance(parameter.type, ScalarType):
        if value is not None and not isinstance(value, Mapping):
            example = f"{{name: {_name(parameter)}, file: {_name(parameter)}.npy}}"
            raise error("input", f"{parameter.name} is a tensor, such as {example}, not {describe(value)}", site)
        return None
    if value is None and parameter.name in IDENTITIES:
        return None
    kind = parameter.type.name
    try:
        number: Any = TypeAdapter(float if is_float(kind) else int).validate_python(value)
    except ValidationError:
        number = None
    if number is None or (not is_float(kind) and convert(number, kind) != number):
        raise error("input", f"{parameter.name} is a scalar of type {kind}, which cannot be {describe(value)}", site)
    return convert(number, kind)


def _static_shape(kernel: PtoKernel, at: int) -> tuple[int, ...] | None:
    use = kernel.survey.buffers[at]
    if use.pipe:
        return (ceil_div(ring_bytes(use.pipe) * kernel.groups * 8, _dtype(kernel, at).bits),)
    return use.shape()


def _operand(
    kernel: PtoKernel, at: int, argument: TensorArgument, shape: tuple[int, ...], given: bool, site: Site
) -> Operand:
    """The file does not mark inputs and outputs, so what the kernel does with a tensor decides."""
    use, dtype = kernel.survey.buffers[at], _dtype(kernel, at)
    if argument.dtype and as_dtype(argument.dtype) is not dtype:
        pointer = kernel.entry.parameters[at].name
        raise error("input", f"'{argument.name}' is given as {argument.dtype}, but {pointer} points to {dtype}", site)
    if given or argument.init == "random":
        return Input(shape, dtype)
    if use.pipe:
        return Workspace(shape, dtype)
    if argument.init:
        return Output(shape, dtype, initial=0 if argument.init == "zeros" else None)
    if use.indexes and not dtype.is_float:
        kernel.notes.append(f"'{argument.name}' holds indices or counts and has no file, so it is all zeros")
        return Input(shape, dtype, random=lambda rng, extents: np.zeros(extents, dtype.codes))
    if use.accumulated:
        return Output(shape, dtype, initial=0)
    if use.read or not use.written:
        return Input(shape, dtype)
    # A launch often fills only its own part of a model's tensor. A stated shape is a promise to fill it all.
    return Output(shape, dtype) if argument.shape else Workspace(shape, dtype)


def _run_file(kernel: PtoKernel, keys: LaunchKeys, needed: int) -> str:
    path = fspath(keys.kernel).strip()
    plain = re.fullmatch(r"[\w./\\][\w./\\:-]*", path)
    lines = [
        f"kernel: {path if plain else json.dumps(path, ensure_ascii=False)}",
        f"cores: {kernel.setup.blocks}  # blocks",
    ]
    lines.append("args:" if needed else "args: []")
    for at, parameter in enumerate(kernel.entry.parameters[:needed]):
        if isinstance(parameter.type, ScalarType):
            value = "null" if parameter.name in IDENTITIES else "VALUE"
            lines.append(f"  - {value}  # {_name(parameter)}: {parameter.type.name}")
            continue
        use, shape = kernel.survey.buffers[at], _static_shape(kernel, at)
        role = "pipe slots" if use.pipe else " and ".join(["read"] * use.read + ["written"] * use.written) or "unused"
        size = f"shape {list(shape)}" if shape else "add a file or a shape, unless the scalars fix its size"
        lines.append(f"  - {{name: {_name(parameter)}, dtype: {_dtype(kernel, at)}}}  # {role}; {size}")
    return "\n".join(lines)
