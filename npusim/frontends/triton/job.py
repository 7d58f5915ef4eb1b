"""A Triton kernel, its grid and its arguments become a Job."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from math import prod
from operator import index
from typing import Any, NamedTuple

import numpy as np

from npusim.errors import Diagnostic, Site, error, suggest
from npusim.files.schema import describe
from npusim.frontends.args import TensorArgument, Undeclared, split_kernel
from npusim.frontends.table import Context
from npusim.frontends.user_code import guarded
from npusim.isa.program import Launch, SyncRules
from npusim.lang.job import Job, Suggestion
from npusim.lang.operands import ArraySpec, Input, Operand

from . import Keys, modules
from .compiler.vector import stored
from .grid import Grid, Pointer, Storage, scalar_loops
from .jit import Autotuner, Config, Heuristics, JitFunction, Launchable
from .language.types import ELEMENT_TYPES, PUBLIC_TYPES, int1
from .source import load_kernel

MAX_PROGRAMS = 65535
_BY_STORAGE = {each.stored.name: each for each in reversed(ELEMENT_TYPES.values()) if each.stored} | {"bit": int1}


class ScriptLaunch(NamedTuple):
    """The `kernel` of a launch from a script. Its tensors are Pointers into the `args`, which lie at `addresses`."""

    function: JitFunction
    arguments: dict[str, Any]
    addresses: dict[str, int]


def load(keys: Keys, context: Context) -> Job:
    where, chip = context.where, modules.CHIP.set(context.hardware)
    try:
        script = keys.kernel if isinstance(keys.kernel, ScriptLaunch) else None
        kernel, notes = (script.function, []) if script else _kernel(keys, context)
        with guarded(where("params" if keys.params else "args")):
            named = {name: _constant(x) for name, x in context.params.items()}
            given = script.arguments | named if script else bind(kernel, list(map(_constant, context.args)), named)
            configs = configurations(kernel, given)
            arguments, options = complete(kernel, given, configs[0])
        with guarded(where("grid")):
            shape = grid_shape(keys.grid, arguments)
    finally:
        modules.CHIP.reset(chip)
    function, what_if = kernel.function, keys.what_if or []
    merged = "merged_grid" in what_if or os.environ.get("TRITON_ALL_BLOCKS_PARALLEL", "").lower() in ("1", "true")
    if not 0 < prod(shape) <= (2**31 if merged else MAX_PROGRAMS):
        advice = ". Loop inside a smaller grid, or set TRITON_ALL_BLOCKS_PARALLEL=1" * bool(prod(shape))
        raise error(
            "input", f"a grid has from 1 to {MAX_PROGRAMS:,} programs, not {prod(shape):,}{advice}", where("grid")
        )
    tensors: dict[str, Operand] = {}
    storages: dict[str, Storage] = {}
    for each, address in zip(context.args, script.addresses.values(), strict=True) if script else ():
        tensors[each.name], storages[each.name] = Input(each.shape, each.dtype), Storage(address=address)
    declare = partial(_declare, context, tensors, storages)
    arguments = {name: declare(name, value, function.is_constant(name)) for name, value in arguments.items()}
    multibuffer = bool(options.get("multibuffer", True))
    grid = Grid(
        function, arguments, storages, shape, context.hardware, multibuffer, merged, "float_compares" in what_if
    )
    shown = {**grid.constants, **options}
    if len(configs) > 1:
        notes.append(f"of its {len(configs)} autotune configurations the first is taken; `npusim tune` tries all")
    return Job(
        function.name,
        tensors,
        grid.cores,
        grid.trace,
        sync="auto",
        rules=SyncRules(gm_races=False),
        params={name: x if isinstance(x, int | float | str | None) else str(x) for name, x in shown.items()},
        fixed=frozenset(given),
        notes=notes,
        remarks=grid.remarks,
        findings=grid.findings if len(configs) == 1 else lambda: list(map(_skippable, grid.findings())),
        source_ops=grid.runs,
        candidates=lambda: (each.all_kwargs() for each in configs if each.kwargs),
        suggestions=partial(_suggestions, grid, keys),
    )


def _skippable(found: Diagnostic) -> Diagnostic:
    """The autotuner passes over a configuration that does not compile, so the kernel itself may be fine."""
    if found.kind != "capacity" or found.severity != "error":
        return found
    return replace(found, severity="warning", message=f"{found.message}\n  Autotune would skip this configuration.")


def _kernel(keys: Keys, context: Context) -> tuple[Launchable, list[str]]:
    file, function = split_kernel(keys.kernel)
    if file.lower().endswith(".py"):
        return load_kernel(context.folder / file, function, context.where("kernel"))
    if not isinstance(kernel := modules.adopt(keys.kernel), Launchable):
        message = "'grid' goes with a @triton.jit function, as in 'kernel: ops.py:add_kernel'"
        raise error("input", message, context.where("grid"))
    return kernel, []


def _constant(value: Any) -> Any:
    """In a run file, a type is written as `tl.float16`."""
    if isinstance(value, str) and value.startswith("tl."):
        if value[3:] not in PUBLIC_TYPES:
            raise error("input", f"unknown type '{value}'. {suggest(value, [f'tl.{name}' for name in PUBLIC_TYPES])}")
        return PUBLIC_TYPES[value[3:]]
    return value


def bind(kernel: Launchable, args: Any, named: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments by name, and the compiler's options, which are the other keywords."""
    names, title = kernel.arg_names, kernel.function.name
    if len(args) > len(names):
        raise error("input", f"{title} takes {len(names)} arguments ({', '.join(names)}), but got {len(args)}")
    given = dict(zip(names, args, strict=False))
    for name, value in named.items():
        if name in given:
            raise error("input", f"{title} got '{name}' both by position and by name")
        if name not in names and (not name.islower() or get_close_matches(name, map(str.lower, names), 1, 0.9)):
            raise error("input", f"{title} has no parameter '{name}'. {suggest(name, names)}")
        given[name] = value
    return given


def configurations(kernel: Launchable, given: Mapping[str, Any]) -> list[Config]:
    """Those of `@triton.autotune` that agree with the arguments, or else the first. A GPU's options do not count."""
    tuner = next((layer for layer in kernel.layers() if isinstance(layer, Autotuner)), None)
    if tuner is None:
        return [Config({})]
    configs = tuner.configs
    if tuner.prune and not any(isinstance(value, TensorArgument) for value in given.values()):
        configs = tuner.prune(configs, dict(given), **given) or configs
    agreeing = (c for c in configs if all(given.get(name, x) == x for name, x in c.all_kwargs().items()))
    return list({repr(c.all_kwargs()): c for c in agreeing}.values()) or configs[:1]


def complete(kernel: Launchable, given: Mapping[str, Any], config: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    """Every parameter's value once the decorators have run, and the compiler's options."""
    parameters = kernel.function.signature.parameters
    defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
    values = defaults | config.all_kwargs() | dict(given)
    for layer in kernel.layers():
        for name, heuristic in layer.values.items() if isinstance(layer, Heuristics) else ():
            values[name] = heuristic(values)
    if missing := [name for name in parameters if name not in values]:
        problem = f"{kernel.function.name} needs a value for {', '.join(missing)}, under 'args' or 'params'"
        raise error("input", f"{problem}. A tensor is written as {{name: x, shape: [64, 1000], dtype: fp32}}")
    plain = {name: x.item() if isinstance(x, np.generic) else modules.adopt(x) for name, x in values.items()}
    return {name: plain.pop(name) for name in parameters}, plain


def grid_shape(grid: Any, arguments: Mapping[str, Any]) -> tuple[int, ...]:
    """Its three axes, from numbers, from expressions of the arguments, or from a function of them."""
    axes = grid(dict(arguments)) if callable(grid) else grid
    axes = axes if isinstance(axes, tuple | list) else [axes]
    names = {"cdiv": modules.cdiv, "triton": modules.stand_in("triton"), **modules.device_properties(), **arguments}
    extents = list(axes)
    if any(isinstance(axis, str) for axis in axes):
        text = ", ".join(map(str, axes))  # as one list, since YAML cuts an unquoted expression at its commas
        try:
            extents = eval(f"[{text}]", names)
        except Exception as failure:
            raise error("input", f"cannot work out the grid [{text}]: {failure}") from None
    if not 1 <= len(extents) <= 3 or not all(hasattr(n, "__index__") and n is not True and n >= 0 for n in extents):
        raise error("input", f"a grid is one to three whole numbers, not {extents}")
    return (*map(index, extents), 1, 1)[:3]


def _declare(
    context: Context,
    tensors: dict[str, Operand],
    storages: dict[str, Storage],
    parameter: str,
    value: Any,
    constant: bool,
) -> Any:
    """Add the GM tensor that an argument names, and give the argument as the kernel takes it."""
    site = _site(context, parameter, value)
    if isinstance(value, Mapping) and not constant:
        raise error("input", f"{parameter} is a tensor, such as {{name: x, file: x.npy}}, not {describe(value)}", site)
    if not isinstance(value, TensorArgument):
        return value
    name, spec = value.name, context.known.get(value.name) or ArraySpec((), "")
    shape, dtype = (
        value.shape or spec.shape,
        value.dtype or _FILE_TYPES.get(context.file_types.get(name, ""), spec.dtype),
    )
    if not (shape and dtype):
        raise error("input", f"'{name}' needs a 'file', or a 'shape' and a 'dtype'", site)
    if dtype not in _BY_STORAGE:
        raise error("input", f"Triton has no pointer to {dtype}", site)
    element = _BY_STORAGE[dtype]
    operand = tensors[name] = value.operand(shape, stored(element), name in context.known)
    has_values = name in context.known or value.init != "none"
    storages[name] = Storage(has_values, isinstance(operand, Undeclared))
    return Pointer(name, element)


_FILE_TYPES = {"int64": "int64", "bool": "bit"}
"""Other kernels take such a file as int32 or uint8. Here the type changes what the compiler does."""


def _site(context: Context, parameter: str, value: Any) -> Site:
    position = next((at for at, each in enumerate(context.args) if each is value), None)
    return context.where("params", parameter) if position is None else context.where("args", position)


def _suggestions(grid: Grid, keys: Keys, launch: Launch) -> Iterator[Suggestion]:
    """Changes worth simulating, in Triton's words."""
    what_if, programs = keys.what_if or [], prod(grid.shape)
    counts = [x for x in grid.arguments.values() if type(x) is int]
    for name, size in grid.constants.items():
        if type(size) is not int or not ("BLOCK" in name.upper() or "TILE" in name.upper()):
            continue
        tiled = [
            (axis, n) for axis, extent in enumerate(grid.shape) for n in counts if modules.cdiv(n, size) == extent > 1
        ]
        for other in (2 * size, 4 * size, 8 * size, 16 * size, *([size // 2] if tiled and size > 1 else [])):
            position = grid.function.arg_names.index(name)
            change: dict[str, Any] = {
                f"args.{position}" if position < len(keys.args or []) else f"params.{name}": other
            }
            for axis, count in tiled[-1:]:
                axes = [modules.cdiv(count, other) if at == axis else extent for at, extent in enumerate(grid.shape)]
                change["grid"] = axes[: max(1, *(at + 1 for at, extent in enumerate(grid.shape) if extent > 1))]
            yield Suggestion(
                "block size", f"set {name}={other}" + f", with grid {change.get('grid')}" * bool(tiled), change
            )
    if programs > grid.lanes and not grid.merged:
        words = f"launch {grid.lanes} programs in place of {programs:,}, each with a loop over"
        words += f" range(tl.program_id(0), {programs}, tl.num_programs(0))"
        yield Suggestion("grid", words, {"what_if": [*what_if, "merged_grid"]})
    if compares := [
        str(site) for site, why in scalar_loops(launch.instructions).items() if why.startswith("a compare")
    ]:
        words = f"compare as floats at {', '.join(compares)}, as in `cols.to(tl.float32) < n`, if the values are"
        words += " below 2**24: an integer compare falls to the Scalar unit"
        yield Suggestion("scalar loop", words, {"what_if": [*what_if, "float_compares"]})
    if not grid.multibuffer:
        yield Suggestion("multibuffering", "launch with multibuffer=True", {"params.multibuffer": True})
