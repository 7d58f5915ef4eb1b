"""The `args` of a run file, checked against the entry's parameters and turned into their bytes."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter, ValidationError

from npusim.dtypes import as_dtype
from npusim.errors import NpusimError, Site, error
from npusim.files.documents import Locate
from npusim.files.schema import Model, describe, validate
from npusim.frontends.args import Reserved, TensorArgument, tensors_in
from npusim.frontends.ascendc.kernel import Program, child, element_type
from npusim.frontends.ascendc.unit import StructArgument, Unit
from npusim.frontends.table import Context
from npusim.isa import formats
from npusim.isa.views import View
from npusim.lang.core import Core
from npusim.lang.operands import Operand, Prepared, Workspace

MAX_TENSORS = 128
SYSTEM_WORKSPACE = 16 * 2**20
"""What the vendor's libraries keep for themselves, before the part that GetUserWorkspace gives."""


class StructEntry(Model):
    """A struct under `args`. The fields that are left out are zero."""

    struct: str
    fields: dict[str, Any] | None = None


class Parameter(NamedTuple):
    name: str
    is_pointer: bool
    type: str
    size: int


def read_structs(args: list[Any], where: Locate) -> list[StructArgument]:
    found = []
    for position, entry in enumerate(args):
        if isinstance(entry, Mapping):
            struct, site = validate(StructEntry, entry, where, ("args", position)), where("args", position)
            if not re.fullmatch(r"(\w+::)*[A-Za-z_]\w*", struct.struct, re.ASCII):
                raise error("input", f"'{struct.struct}' is not the name of a struct", site)
            found.append(StructArgument(position, struct.struct, dict(_paths("", struct.fields or {}, site))))
    return found


def _paths(path: str, value: Any, site: Site) -> Iterator[tuple[str, Any]]:
    """A list of numbers stays whole, however it nests."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            if not re.fullmatch(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*", str(name), re.ASCII):
                raise error("input", f"'{name}' is not the name of a field", site)
            yield from _paths(f"{path}.{name}".lstrip("."), item, site)
    elif isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        for at, item in enumerate(value):
            yield from _paths(f"{path}[{at}]", item, site)
    else:
        yield path, value


def _numbers(value: Any) -> list[Any]:
    return (
        [each for item in value for each in _numbers(item)] if isinstance(value, list | tuple | np.ndarray) else [value]
    )


def _encode(value: Any, kind: str, what: str, site: Site) -> bytes:
    """A number's bytes in a C type. One that the type cannot hold is refused."""
    found = f"the tensor '{value.name}'" if isinstance(value, TensorArgument) else describe(value)
    refusal = error("input", f"{what} is of type {kind}, which cannot be {found}", site)
    try:
        number = TypeAdapter(
            float if kind.startswith(("fp", "bf")) else bool if kind == "bool" else int
        ).validate_python(value)
        if kind in ("fp32", "fp16", "bf16"):
            if np.isfinite(number) and formats.unfit(number, as_dtype(kind)):
                raise refusal
            return formats.encode(np.array([number]), as_dtype(kind)).tobytes()
        return np.array(number, kind.replace("fp", "float")).tobytes()
    except (ValidationError, OverflowError):
        raise refusal from None


class Arguments:
    """`tensors` are those in GM, and `pointers` their names in the order that the entry takes them."""

    def __init__(self, unit: Unit, program: Program, context: Context) -> None:
        with child(program.path) as (records, _):
            described = [
                (record[0], *record[4]) for record in (json.loads(line.partition(b" ")[2]) for line in records)
            ]
        names = unit.source.parameter_names(unit.entry)
        kinds = [(kind == "pointer", *rest) for kind, *rest in described if kind in ("value", "pointer")]
        names = names if len(names) == len(kinds) else [f"arg{at}" for at in range(len(kinds))]
        parameters = [Parameter(name, *kind) for name, kind in zip(names, kinds, strict=True)]
        if len(context.args) != len(parameters):
            raise template(unit, parameters, context)
        self.tensors: dict[str, Operand] = {}
        self.pointers: list[str] = []
        self._context, self._constants = context, dict[str, np.ndarray]()
        self._spare = SYSTEM_WORKSPACE * (1 + ("GetUserWorkspace" in unit.words))
        self._parts: list[str | TensorArgument] = []
        layouts = iter(described[len(parameters) :])
        structs = {each.position: self._fill(each, layouts) for each in unit.request.structs}
        for at, (parameter, given) in enumerate(zip(parameters, context.args, strict=True)):
            self._add(parameter, structs.get(at, given), context.where("args", at))
        if len(self.pointers) > MAX_TENSORS:
            raise error("input", f"a kernel takes at most {MAX_TENSORS} tensors", context.where("args"))

    def _fill(self, struct: StructArgument, layouts: Iterator[tuple[Any, ...]]) -> bytes:
        data = bytearray(next(layouts)[1])
        for path, value in struct.fields.items():
            _, kind, offset, size = next(layouts)
            what = f"{struct.name}.{path}"
            site = self._context.where("args", struct.position, "fields", re.split(r"\W", path)[0])
            if kind == "void":
                raise error("input", f"{what} is not a number. If it is a struct, give its fields as a mapping", site)
            held = b"".join(_encode(number, kind, what, site) for number in _numbers(value))
            if len(held) > size or not 0 <= offset <= len(data) - size:
                raise error("input", f"{what} cannot hold {len(_numbers(value))} numbers, or lies past its array", site)
            data[offset : offset + len(held)] = held
        return bytes(data)

    def _add(self, parameter: Parameter, given: Any, site: Site) -> None:
        name = parameter.name
        if isinstance(given, TensorArgument) and (parameter.is_pointer or parameter.type == "void"):
            self._add_tensor(parameter, given, site)
        elif isinstance(given, bytes) and parameter.is_pointer:
            self._add_constant(name, given)
        elif parameter.is_pointer and isinstance(given, list) and {*map(type, given)} == {TensorArgument}:
            self._add_list(parameter, given, site)
        elif given is None and parameter.is_pointer and "workspace" in name.lower():
            self._point_to(self._unused(name), Reserved(self._spare, "uint8"), f"w {self._spare}")
        elif parameter.is_pointer:
            if given is not None and given != 0:
                example = f"{{name: {name}, file: {name}.npy}}"
                raise error(
                    "input", f"{name} is a pointer: give a tensor, such as {example}, not {describe(given)}", site
                )
            self._parts.append(f"v 0 {bytes(parameter.size).hex()}")
        elif parameter.type == "void":
            if not isinstance(given, bytes) or len(given) != parameter.size:
                raise error(
                    "input", f"{name} is a struct of {parameter.size} bytes: give {{struct: NAME, fields: ...}}", site
                )
            self._parts.append(f"v 0 {given.hex()}")
        else:
            self._parts.append(
                f"v 0 {_encode({} if isinstance(given, bytes) else given, parameter.type, name, site).hex()}"
            )

    def _add_constant(self, name: str, data: bytes) -> None:
        name = self._unused(name)
        self._constants[name] = np.frombuffer(data + bytes(-len(data) % 32), np.uint8)
        self._point_to(name, Prepared(self._constants[name].shape, "uint8"), f"c {len(data)} {data.hex()}")

    def _add_list(self, parameter: Parameter, members: list[TensorArgument], site: Site) -> None:
        """A dynamic input: where its pointers start, each tensor's rank and shape, and then room for the pointers."""
        self._parts.append(f"l {len(members)}")
        for each in members:
            self._add_tensor(parameter._replace(type="void"), each, site)
        shapes = [self.tensors[each.name].shape for each in members]
        rank = max(map(len, shapes))
        words = [word for shape in shapes for word in (len(shapes) << 32 | rank, *[1] * (rank - len(shape)), *shape)]
        self._add_constant(parameter.name, np.array([8 + 8 * len(words), *words, *[0] * len(shapes)], "<u8").tobytes())

    def _add_tensor(self, parameter: Parameter, given: TensorArgument, site: Site) -> None:
        spec, is_workspace = self._context.known.get(given.name), "workspace" in (parameter.name + given.name).lower()
        typed = None if parameter.type in ("uint8", "void") else element_type(parameter.type).name
        stored = self._context.file_types.get(given.name) or (spec and spec.dtype)
        stored = stored if stored in ("int64", "uint64", "float64") else spec and spec.dtype
        dtype = given.dtype or typed or stored or ("uint8" if is_workspace else None)
        shape = given.shape or (spec and spec.shape)
        if not shape or not dtype:
            raise error("input", f"'{given.name}' needs a file, or else a shape and a dtype", site)
        if not given.dtype and not typed and dtype in ("fp64", "float64"):
            problem = (
                f"{parameter.name} points to bytes, so nothing says which type the float64 values of '{given.name}'"
            )
            raise error("input", f"{problem} should have. Give its dtype", site)
        element = as_dtype({"bool": "uint8", "uint64": "int64"}.get(dtype, dtype))
        operand = given.operand(shape, element, spec is not None)
        if is_workspace and spec is None and not given.init:
            operand = Workspace(shape, element)
        size = element.nbytes(int(np.prod(shape)))
        if parameter.is_pointer:
            self._point_to(given.name, operand, f"{'w' if is_workspace else 't'} {size}")
        elif size == parameter.size and spec:
            self.tensors[given.name] = operand
            self._parts.append(given)
        else:
            raise error(
                "input", f"{parameter.name} is a struct, so '{given.name}' must give its {parameter.size} bytes", site
            )

    def _unused(self, name: str) -> str:
        taken = {each.name for _, each in tensors_in(self._context.args)} | self.tensors.keys()
        return self._unused(f"{name}_") if name in taken else name

    def _point_to(self, name: str, operand: Operand, part: str) -> None:
        self.tensors[name] = operand
        self.pointers.append(name)
        self._parts.append(part)

    def prepare(self, tensors: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        return self._constants

    def message(self, core: Core, views: Mapping[str, View]) -> bytes:
        """What the kernel's process reads first."""
        parts = (
            each if isinstance(each, str) else f"v 0 {core.peek(views[each.name]).tobytes().hex()}"
            for each in self._parts
        )
        return f"{' '.join(parts)}\n".encode()


def template(unit: Unit, parameters: list[Parameter], context: Context) -> NpusimError:
    lines = [
        f"{unit.name} takes {len(parameters)} arguments, but 'args' has {len(context.args)}. Complete these:\n\nargs:"
    ]
    for each in parameters:
        if (each.type == "void" and not each.is_pointer) or ("tiling" in each.name.lower() and each.is_pointer):
            struct = unit.tiling if "tiling" in each.name.lower() else None
            fields = ", ".join(f"{name}: VALUE" for name in (unit.fields_of(struct) if struct else ()))
            entry = f"{{struct: {struct or 'NAME'}, fields: {{{fields}}}}}"
        elif each.is_pointer:
            dtype = "TYPE" if each.type in ("uint8", "void") else each.type
            entry = (
                "null" if "workspace" in each.name.lower() else f"{{name: {each.name}, shape: [SIZE], dtype: {dtype}}}"
            )
        else:
            entry = "VALUE"
        lines.append(f"  - {entry}  # {each.name}" + f": {each.type}" * (entry == "VALUE"))
    return error("input", "\n".join(lines), context.where("args"))
