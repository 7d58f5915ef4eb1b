"""A kernel's file as it is for one kind of core: its entry, what that reaches, and the program that they compile to."""

import re
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from npusim.errors import NpusimError, Site, error, suggest
from npusim.files.documents import Locate
from npusim.frontends.ascendc.compiler import CompileError, build, preprocess
from npusim.frontends.ascendc.declarations import DECLARATIONS, INTERNAL
from npusim.frontends.ascendc.header import as_function, header
from npusim.frontends.ascendc.kernel import Program
from npusim.frontends.ascendc.project import Project
from npusim.frontends.ascendc.source import Declaration, Source
from npusim.frontends.ascendc.table import CALLS

_REFUSED = {
    "the 950's MicroAPI": "MicroAPI RegTensor MaskReg __VEC_SCOPE__ __simd_vf__ __simd_callee__",
    "SIMT": "Simt __simt_vf__ __simt_callee__ threadIdx asc_vf_call",
    "the template library CATLASS": "Catlass CATLASS_DEVICE CATLASS_GLOBAL",
    "the template library ATVOSS": "ATVOSS Atvoss ATVC ElementwiseSch ElementwiseSch16B BroadcastSch ReduceSch DAGSch",
    "the Tensor API": "Te",
    "communication between chips (HCCL)": "Hccl GetHcclContext",
    "Matmul with sparse weights": "SparseMatmulType",
    "the obsolete tik2 dialect": "tik2",
}
_OF_CUBE = {"Mmad", "LoadData", "Fixpipe", "MatmulImpl", "Matmul", "A1", "B1", "CO1", "L1", "MTE1_M"}
_OF_VECTOR = {"VECIN", "VECOUT", "VECCALC", "LCM", "UB", "MTE2_V", "V_MTE3", "PIPE_V"}
_READS_EXTREMES = {"GetReduceMaxMinCount", "GetReduceRepeatMaxMinSpr"}
_CONSTANT = r"(\bconst(?:expr)?\s[\w\s:]*\s{}\s*=)([^;=][^;]*);"
_UNDECLARED = re.compile(
    r"'(\w+)' (?:was not declared|is not a member of 'AscendC|in namespace 'AscendC'|has not been declared)"
    r"|no arguments to '(\w+)'|(?:undeclared identifier|no template named) '(\w+)'"
    r"|no (?:member|type) named '(\w+)' in namespace 'AscendC'"
)


class StructArgument(NamedTuple):
    """An entry of `args` that fills a struct. `fields` has each value under its C++ path, such as `cube.shape[1]`."""

    position: int
    name: str
    fields: dict[str, object]


class Request(NamedTuple):
    """What a run file says of a kernel's source."""

    file: Path
    function: str
    project: Project
    macros: dict[str, str]
    structs: list[StructArgument]
    where: Locate


def task_type(request: Request) -> tuple[dict[str, "Unit"], int]:
    """The kernel for each kind of core that it runs on, and the vector cores of a block if that is both kinds."""
    vector = Unit(request, "vector")
    cubes, lanes = vector.declared_cores or (None, None)
    if cubes == 0:
        return {"vector": vector}, 1
    cube = Unit(request, "cube")
    if cubes is None:
        words = {*vector.words, *cube.words}
        served = "REGIST_MATMUL_OBJ" in " ".join(words) and not cube.cube_only
        cubes, lanes = bool(words & _OF_CUBE), 2 * (served or bool(words & _OF_VECTOR))
    return {"vector": vector} if not cubes else {"cube": cube, "vector": vector} if lanes else {
        "cube": cube
    }, lanes or 1


class Unit:
    def __init__(self, request: Request, kind: str) -> None:
        self.request, self.kind, self.files = request, kind, list[str]()
        self._macros = {**request.macros, **({"NPUSIM_CUBE": "1"} if kind == "cube" else {})}
        self._constants: dict[str, str] = {}
        self._read()
        if "TILING_KEY_VAR" in self.words and "TILING_KEY_VAR" not in self._macros:
            keys = list(dict.fromkeys(re.findall(r"TILING_KEY_VAR == \( (\w+)", " ".join(self.words))))
            if keys and "0" not in keys:
                advice = f"Choose one with 'define: {{TILING_KEY_VAR: {keys[0]}}}'"
                raise error("input", f"{self.name} has the tiling keys {', '.join(keys[:12])}. {advice}", self.site)
            self._macros["TILING_KEY_VAR"] = "0"
            self._read()

    def _read(self) -> None:
        request = self.request
        text = self._preprocessed()
        for name, value in self._constants.items():
            text = re.sub(_CONSTANT.format(name), partial(_initialised, value), text)
        self.source = source = Source(text, self.files)
        self.entry = self._find_entry()
        self.name, self.site = self.entry.names[-1], source.site(self.entry.parameters)
        self._given = re.findall(r"\w+", " ".join([request.function, *(each.name for each in request.structs)]))
        if "NPUSIM_TILING" in source.words(self.entry) and not request.structs:
            self._given += re.findall(r"\w+", self.tiling or "")
        self.kept = source.reachable([self.name, *self._given])
        self.words = [word for each in self.kept for word in source.words(each)]

    def _preprocessed(self) -> str:
        """An entry of `define` that the kernel declares as a constant is no macro, but that constant's value."""
        request, macros = self.request, self._macros
        ending = "".join(f"NPUSIM_END {name} NPUSIM_END {value}\n" for name, value in macros.items())
        ending += "NPUSIM_END ASCENDC_CUBE_ONLY\n"
        whole = preprocess(request.file, request.project, macros, ending)
        text, *ends, last = whole.split("NPUSIM_END")
        self.cube_only = last.strip() != "ASCENDC_CUBE_ONLY"
        for (name, value), final, given in zip(list(macros.items()), ends[::2], ends[1::2], strict=True):
            spelt = re.escape(given.strip())
            if re.search(_CONSTANT.format(spelt), text) and not spelt.isidentifier():
                alone = {key: each for key, each in macros.items() if key != name}
                plain = preprocess(request.file, request.project, alone)
                if re.search(_CONSTANT.format(name), plain):
                    self._constants[name], self._macros = value, alone
                    return self._preprocessed()
            if "".join(final.split()) not in ("".join(given.split()), name):
                problem = (
                    f"the kernel defines {name} itself, as {final.strip()}. Put that #define inside #ifndef {name}"
                )
                raise error("input", problem, request.where("define", name))
        return text

    def _find_entry(self) -> Declaration:
        entries, where = {each.names[-1]: each for each in self.source.entries}, self.request.where("kernel")
        asked = re.fullmatch(r"(?:\w*::)*(\w*)\s*(<[\w\s,:<>+*/().-]*>)?", self.request.function, re.ASCII)
        if asked is None:
            raise error("input", f"'{self.request.function}' is not a function, such as add or add<half, 8>", where)
        file, self._template = self.request.file.name, asked[2] or ""
        if not entries:
            if "__global__" in self.source.tokens:  # a bracket is missing, and the compiler can say where
                self.site = where
                self._build(self.source.text(self.source.declarations), self.source.tokens)
            raise error("input", f"{file} defines no kernel: none of its functions is __global__", where)
        if asked[1] not in entries and (asked[1] or len(entries) > 1):
            problem = f"{file} has no kernel '{asked[1]}'" if asked[1] else f"{file} has several kernels"
            raise error("input", f"{problem}. {suggest(asked[1], entries)}", where)
        return entries[asked[1] or next(iter(entries))]

    @property
    def declared_cores(self) -> tuple[int, int] | None:
        """The cube cores and the vector cores of a block, if the kernel says."""
        text = " ".join(self.source.words(self.entry))
        stated = dict(re.findall(r"NPUSIM_TASK_TYPE \( (default|\d+)\w* , KERNEL_TYPE_(\w+)", text))
        if kind := stated.get(self._macros.get("TILING_KEY_VAR", "0")) or stated.get("default"):
            ratio = re.fullmatch(r"MIX_AIC_1_(\d)", kind)
            return (1, int(ratio[1])) if ratio else (0, 1) if "AIV" in kind else (1, 0) if "AIC_" in kind else None
        if ratio := re.search(r"__mix__ \( (\d) , (\d)", text):
            return int(ratio[1]), int(ratio[2])
        return (0, 1) if "__vector__" in text else (1, 0) if "__cube__" in text else None

    @property
    def asks_for_block(self) -> bool:
        return not {"GetBlockIdx", "get_block_idx", "block_idx"}.isdisjoint(self.words)

    @property
    def uses_matmul(self) -> bool:
        return not {"Matmul", "MatmulImpl"}.isdisjoint(self.words)

    @property
    def tiling(self) -> str | None:
        """The struct that the kernel, or else its host, registers."""
        stated = re.search(r"NPUSIM_DEFAULT_TILING \( (.*?) \)", " ".join(self.source.words(self.entry)))
        key = self._macros.get("TILING_KEY_VAR", "0")
        return stated[1].replace(" ", "") if stated else self.request.project.registered(self.name, key)

    def fields_of(self, struct: str) -> list[str]:
        last = struct.rpartition(":")[2]
        file = None if last in self._declared else self.request.project.defining(last)
        return (self._host_source(file) if file else self.source).members(last)

    @cached_property
    def _declared(self) -> dict[str, Declaration]:
        return {each.names[0]: each for each in self.source.declarations if each.names and not each.parameters}

    def _host_source(self, file: Path) -> Source:
        return Source(preprocess(file, self.request.project, self._macros, for_host=True), self.files)

    def _host_structs(self, named: dict[str, Site]) -> tuple[str, list[str]]:
        """The text and the tokens of the structs that only the host's code defines: these, and the kernel's own."""
        project, known = self.request.project, {*self._declared, *DECLARATIONS}
        text, words, used = "", list[str](), {*named, *self.words}
        for name in [*named, *sorted(project.tilings & used)]:
            if name in known:
                continue
            if not (file := project.defining(name)):
                advice = suggest(name, {*project.tilings, *(n for n, d in self._declared.items() if d.is_class)})
                problem = f"no struct '{name}' is defined in the kernel, ../op_host or the 'include' folders"
                raise error("input", problem + f". {advice}" * advice.startswith("Did"), named[name])
            host, space = self._host_source(file), f"npusim_host{len(known)}"
            structs = [d for d in host.declarations if d.is_class and d.names and host.tokens[d.start] != "class"]
            wanted = {d.names[0]: d for d in structs if d.names[0] in used - known and host.tokens[d.start] != "enum"}
            kept = [d for d in host.reachable(wanted) if host.tokens[d.start] != "using" or d.names]
            text += f"namespace {space} {{\n{host.text(kept)}\n}}\n"
            text += "".join(f"using {space}::{d.qualified};\n" for d in wanted.values())
            known |= {name, *wanted}
            words += [word for d in kept for word in host.words(d)]
        return text, words

    def _full_name(self, struct: str) -> str:
        last = struct.rpartition(":")[2]
        if last not in self._declared:
            return last
        return self._declared[last].qualified if struct == last else struct

    def compile(self) -> Program:
        for what, marks in _REFUSED.items():
            if found := self.source.first_use(self.kept, marks.split()):
                raise error("unsupported", f"npusim does not run {what}, which this kernel uses ({found[0]})", found[1])
        if (
            self.entry.is_template
            and not self._template
            and "=" not in self.source.tokens[self.entry.start : self.entry.parameters]
        ):
            example = f"{self.request.file.name}:{self.name}<...>"
            raise error(
                "input", f"{self.name} is a template. Give its arguments, as in {example}", self.request.where("kernel")
            )
        structs = {each.name: self.request.where("args", each.position) for each in self.request.structs}
        if "NPUSIM_TILING" in self.words and not structs:
            if not (registered := self.tiling):
                problem = "GET_TILING_DATA names no type, so the last of 'args' must: {struct: NAME, fields: {...}}"
                raise error("input", problem, self.request.where("args"))
            structs[registered] = self.site
        host_text, host_words = self._host_structs({name.rpartition(":")[2]: at for name, at in structs.items()})
        source, text = self.source, ""
        passed = source.passed_as_arguments(self.kept, [name for name in CALLS if name[0].isupper()])
        for at, site in zip(passed, map(source.site, passed), strict=True):
            text += as_function(source.tokens[at], at, self.files.index(site.file), site.line)
        text += source.text(self.kept, passed)
        if structs:
            text = re.sub(r"\bNPUSIM_TILING\b", self._full_name([*structs][-1]), text)
        entry = f"&::{self.entry.qualified}{self._template or '<>' * self.entry.is_template}"
        lines = ['#line 1 "kernel"', f"static auto* npusim_entry() {{ return {entry}; }}"]
        lines += ["void npusim::run() { run_entry(npusim_entry()); }", "static void npusim_structs() {"]
        for each in self.request.structs:
            lines += [f'#line 1 "args {each.position}"', f"{{ using T = {self._full_name(each.name)};"]
            lines[-1] += (
                ' alignas(T) static char room[sizeof(T)]; npusim::send("struct", npusim::Site(), {}, {sizeof(T)});'
            )
            lines += [f"npusim::describe_field(room, ((T*)room)->{path});" for path in each.fields] + ["}"]
        lines += ["}", "void npusim::describe() { describe_entry(npusim_entry()); npusim_structs(); }"]
        path = self._build("\n".join([host_text, text, *lines, ""]), [*self.words, *host_words, *self._given, "", ""])
        return Program(path, self.files, not _READS_EXTREMES.isdisjoint(self.words))

    def _build(self, text: str, words: list[str]) -> Path:
        """Compile. A call that nothing declares is one that we lack, and matters only if it runs."""
        called = {name for name, after in pairwise(words) if after in ("(", "<")}
        own = {name for each in self.source.declarations for name in each.names}
        lacking, first = set[str](), None
        while True:
            try:
                return build(header(words, self.kind == "cube", self.cube_only, own, sorted(lacking)) + text)
            except CompileError as failure:
                missing = [_undeclared(message) or "" for message, _ in failure.faults]
                more = {name for name in missing if name in called - own or name in INTERNAL} - lacking
                if not more:
                    is_about_them = first and failure.faults and any(name in failure.faults[0][0] for name in lacking)
                    raise self._explain(first if first and (is_about_them or not failure.faults) else failure) from None
                lacking, first = lacking | more, first or failure

    def _explain(self, failure: CompileError) -> NpusimError:
        """The first error, at the user's own line."""
        if not failure.faults:
            undefined = re.search(r"undefined (?:reference to `|symbol: )([^'\n]*)", failure.output)
            message = f"{undefined[1]} is declared, but not defined in this file or its headers" if undefined else None
            return error("input", message or f"the compiler failed: {failure.output.strip()[:600]}", self.site)
        message, places = failure.faults[0]
        message = re.sub(r" \{aka '[^']*'\}| \(aka '[^']*'\)|npusim_host\d+::|npusim::", "", message)
        message = message.replace("Narrow<10>", "half").replace("Narrow<7>", "bfloat16_t")
        name = _undeclared(message) or ""
        if name.startswith(("DTYPE_", "FORMAT_")) or (
            (found := re.search(r"'(DTYPE_\w+)'", message)) and (name := found[1])
        ):
            message = f"the macro {name} has no value. Give it one, as in 'define: {{{name}: half}}'"
        elif name and "AscendC" in message.partition("did you mean")[0]:
            message = f"npusim lacks AscendC::{name}"
        for file, line in places:
            if file.isdigit():
                return error("input", message, Site(self.files[int(file)], line))
            if file == "kernel":
                return error(
                    "input", f"cannot call {self.name}{self._template}: {message}", self.request.where("kernel")
                )
            if file.startswith("args "):
                return self._explain_field(int(file[5:]), line, message)
        return error("input", message, self.site)

    def _explain_field(self, position: int, line: int, message: str) -> NpusimError:
        struct = next(each for each in self.request.structs if each.position == position)
        if 2 <= line <= len(struct.fields) + 1:
            path = list(struct.fields)[line - 2]
            hint = re.search(r"did you mean '(\w+)'", message)
            message = f"{struct.name} has no field '{path}'" + (f". Did you mean '{hint[1]}'?" if hint else "")
            return error("input", message, self.request.where("args", position, "fields", re.split(r"\W", path)[0]))
        return error("input", message, self.request.where("args", position))


def _initialised(value: str, constant: re.Match[str]) -> str:
    return f"{constant[1]} {value};" + "\n" * constant[2].count("\n")


def _undeclared(message: str) -> str | None:
    found = _UNDECLARED.search(message)
    return found and next(filter(None, found.groups()))
