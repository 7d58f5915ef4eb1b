"""A `.cpp` kernel and the `args` of a run file become a Job."""

import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path

from npusim.errors import Diagnostic, NpusimError, Site, error, located
from npusim.files.reading import open_input
from npusim.frontends.args import Reserved, split_kernel
from npusim.frontends.ascendc import (  # noqa: F401  (importing them fills the table)
    Keys,
    copy_calls,
    cube_calls,
    intrinsics,
    library_calls,
    matmul,
    reduce_calls,
    row_calls,
    shuffle_calls,
    sync_calls,
    vector_calls,
)
from npusim.frontends.ascendc.arguments import Arguments, Parameter, read_structs, template
from npusim.frontends.ascendc.kernel import Kernel, Shared
from npusim.frontends.ascendc.project import Project
from npusim.frontends.ascendc.unit import Request, Unit, task_type
from npusim.frontends.ascendc.wording import reword
from npusim.frontends.table import Context
from npusim.isa.program import ASCEND_C
from npusim.isa.views import Tensor, View
from npusim.lang.core import Core
from npusim.lang.job import Job
from npusim.lang.trace import launch_cores

MAX_BLOCKS = 65535
_MAIL = "matmul_workspace"
_GRAPH_TYPES = {
    "float": "DT_FLOAT",
    "half": "DT_FLOAT16",
    "bfloat16_t": "DT_BF16",
    "bool": "DT_BOOL",
    "int4b_t": "DT_INT4",
}
_CPP_TYPES = {"fp32": "float", "fp16": "half", "bf16": "bfloat16_t"}


def load(keys: Keys, context: Context) -> Job:
    try:
        return _load(keys, context)
    except NpusimError as fault:
        raise located(fault, context.where("kernel")) from None


def _load(keys: Keys, context: Context) -> Job:
    chip, where = context.hardware, context.where
    if chip.coupled or chip.cube.a_layout != "zz":
        problem = f"Ascend C is compiled for architecture 2201 (A2 and A3), and {chip.name} is of another"
        raise error("input", f"{problem}. Use a chip such as ascend910b2", where("kernel"))
    file, function = split_kernel(keys.kernel)
    with open_input(context.folder / file, where("kernel")) as source:
        start, first_line = source.read(3), Site(str(source.name), 1)
    if start.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        raise error("input", "a compiler cannot read UTF-16. Save the file as UTF-8", first_line)
    if start == b"```":
        raise error("input", "this line is a Markdown fence, not C++. Delete it, and the one at the end", first_line)
    structs = read_structs(context.args, where)
    project = Project(context.folder / file, _folders(keys, context))
    request = Request(context.folder / file, function, project, _macros(keys, context), structs, where)
    units, lanes = task_type(request)
    first: Unit = next(iter(units.values()))
    if "NPUSIM_TILING" in first.words and not context.args:  # it cannot be compiled before they name its struct
        names = first.source.parameter_names(first.entry)
        raise template(first, [Parameter(name, True, "uint8", 8) for name in names], context)
    programs = {kind: unit.compile() for kind, unit in units.items()}
    arguments = Arguments(first, programs[first.kind], context)

    blocks = keys.cores or 1
    if keys.cores is None and any(unit.asks_for_block for unit in units.values()):
        raise error(
            "input", f"{first.name} divides its work among blocks. Give their number as 'cores'", where("kernel")
        )
    if blocks > MAX_BLOCKS:
        raise error("input", f"a launch has at most {MAX_BLOCKS:,} blocks, not {blocks:,}", where("cores"))
    is_mixed = len(units) > 1
    groups = min(blocks, chip.cube_cores if "cube" in units else chip.vector_cores)
    if is_mixed and lanes > chip.vector_cores_per_cube:
        raise error("input", f"{first.name} needs {lanes} vector cores for each cube core, unlike {chip.name}")
    cores = launch_cores(chip, "mixed" if is_mixed else first.kind, groups)
    cores = [c for c in cores if not is_mixed or c.kind == "cube" or c.index % chip.vector_cores_per_cube < lanes]

    tensors, notes = dict(arguments.tensors), []
    if any(unit.uses_matmul for unit in units.values()):
        notes.append(
            "Matmul follows its tiling in npusim's own schedule, so the vendor's library may take other cycles"
        )
        if is_mixed:
            tensors[_MAIL] = Reserved(groups * chip.vector_cores_per_cube * matmul.MAIL_BYTES, "uint8")
    launches: list[Shared] = []
    findings: dict[Hashable, Diagnostic] = {}

    def body(core: Core, views: Mapping[str, View]) -> None:
        builder = core.builder
        builder.at(first.site)
        builder.c_casts = True
        if not launches or launches[0].launch is not builder.launch:
            in_gm = [_whole(views[name], first.site) for name in arguments.pointers]
            mail = views[_MAIL].tensor if _MAIL in views else None
            launches[:] = [Shared(builder.launch, in_gm, is_mixed, blocks > groups, mail, findings)]
        kernel = Kernel(core, programs[builder.core.kind], launches[0])
        kernel.site, is_lane = first.site, is_mixed and core.has_vector
        start = core.group if is_mixed else core.index
        for block in range(start, blocks, groups):
            if block > start:
                core.barrier()
            kernel.run(block, blocks, core.lane * is_lane, lanes if is_lane else 1, arguments.message(core, views))
            matmul.finish(kernel)

    return Job(
        first.name,
        tensors,
        cores,
        body,
        "manual",
        notes=notes,
        prepare=arguments.prepare,
        rules=ASCEND_C,
        findings=lambda: [*findings.values(), *_idle(first, launches[0])],
        reword=reword,
        constants=_constants(keys, first),
    )


def _constants(keys: Keys, unit: Unit) -> dict[str, int]:
    """The `constexpr` numbers of the source, the macros and the fields of the structs."""
    in_source = re.findall(r"\bconstexpr (?:[\w:]+ )+(\w+) = ([1-9]\d*)[uUlL]* ;", " ".join(unit.words))
    defined = {name: int(value) for name, value in in_source} | (keys.define or {})
    found: dict[str, object] = {f"define.{name}": value for name, value in defined.items()}
    for each in unit.request.structs:
        found |= {f"args.{each.position}.fields.{path}": value for path, value in each.fields.items()}
    return {key: value for key, value in found.items() if type(value) is int and "[" not in key}


def _idle(unit: Unit, shared: Shared) -> Iterator[Diagnostic]:
    """Its outputs then count as inputs, so nothing else would tell."""
    if shared.gm and not any(each.gm is not None and each.gm in each.writes for each in shared.launch.instructions):
        message = f"{unit.name} writes nothing to GM. Check its tiling fields, its tiling key and 'cores'"
        yield Diagnostic("uninitialised", message, (str(unit.site),), "warning")


def _whole(view: View, site: Site) -> Tensor:
    if view.offset or view.tensor.layout != "row" or view.reshape(-1).strides != (1,):
        raise error("input", f"a kernel takes a pointer, so {view} must be contiguous and in row-major order", site)
    return view.tensor


def _folders(keys: Keys, context: Context) -> list[Path]:
    folders = [context.folder / name for name in keys.include or ()]
    for at, folder in enumerate(folders):
        if not folder.is_dir():
            raise error("input", f"there is no folder '{folder}'", context.where("include", at))
    return folders


def _macros(keys: Keys, context: Context) -> dict[str, str]:
    """Those of `define`. As in the vendor's build, each DTYPE_ macro brings its ORIG_DTYPE_ one."""
    macros: dict[str, str] = {}
    for name, value in (keys.define or {}).items():
        text = "1" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or not text.isprintable():
            raise error("input", "a macro is a C name with a value of one line", context.where("define", name))
        if name.startswith("DTYPE_"):
            text = _CPP_TYPES.get(text, text + "_t" * bool(re.fullmatch(r"u?int\d+", text)))
            macros.setdefault(f"ORIG_{name}", _GRAPH_TYPES.get(text, f"DT_{text.removesuffix('_t').upper()}"))
        macros[name] = text
    return macros
