"""The header that a kernel is compiled with: the fixed part in `include/`, and the calls and types that it names."""

import re
from collections.abc import Collection

from npusim.frontends.ascendc.declarations import DECLARATIONS, INTERNAL
from npusim.frontends.ascendc.table import CALLS

_MOST_ARGUMENTS = 24
_TEMPLATES = (
    ("auto... V", "V..."),
    ("class T, auto... V", "N(T), V..."),
    ("class T, class U, auto... V", "N(T), N(U), V..."),
    ("class T, class U, class S, auto... V", "N(T), N(U), N(S), V..."),
    ("class T, class U, class S, class R, auto... V", "N(T), N(U), N(S), N(R), V..."),
    ("auto A, class T, auto... V", "A, N(T), V..."),
    ("auto A, class T, class U, auto... V", "A, N(T), N(U), V..."),
)
"""The forms that a call's explicit template arguments may have, and how they are sent."""
_STANDARD_HEADERS = {
    "limits": r"numeric_limits",
    "algorithm": r"min|max|clamp|sort|(fill|copy)(_n)?",
    "utility": r"pair|make_pair|swap|move|forward|declval|\w+_sequence",
    "tuple": r"\w*tuple\w*|tie|get",
    "array": r"array",
    "cmath": r"abs|fabs|sqrt|exp|log|pow|ceil|floor|round|isnan|isinf",
    "cstddef": r"size_t|ptrdiff_t",
    "cstdint": r"u?int\w+_t",
    "cstring": r"mem\w+",
    "type_traits": r".*",
}
_WATCH_MEMORY = "\n".join(
    f'extern "C" void* __tsan_{name}(void*, {source}, __SIZE_TYPE__);\n#define __builtin_{name} __tsan_{name}'
    for name, source in (("memcpy", "const void*"), ("memmove", "const void*"), ("memset", "int"))
)
"""The C library is not instrumented, so its copies go by way of runtime.cpp."""
_C_MATHS = re.compile(r"(f?abs|sqrt|exp|log|log2|pow|ceil|floor|round|rint|fmax|fmin|tanh|sin|cos|erf)f?|isnan|isinf")
_WRITTEN_OUT = {"GetAccVal", "GetReduceMaxMinCount", "TPipe"}
"""The calls that `include/` declares in a form that a general one would clash with."""
_OF_MACRO = re.compile(r"[A-Z][A-Z0-9_]*")
_OF_MATMUL = re.compile(
    r"Matmul(Impl|Type|Config|ApiStaticTiling|ShapeParams)?|CFG_(NORM|MDL)|GetMmDstType|Get(MM|Normal|MDL|Basic)Config"
)


def header(words: list[str], is_cube: bool, cube_only: bool, own: Collection[str], lacking: Collection[str]) -> str:
    """For a kernel with these tokens and `own` names. The `lacking` calls are refused only if they run."""
    internal, lacking = INTERNAL.keys() & {*lacking}, {*lacking} - INTERNAL.keys()
    triples = list(zip(words, words[1:], words[2:], strict=False))
    standard = {name for space, colons, name in triples if space in ("std", "Std") and colons == "::"}
    headers = {next(h for h, names in _STANDARD_HEADERS.items() if re.fullmatch(names, name)) for name in standard}
    called = {name for before, name, after in triples if after in ("(", "<") and before not in (".", "->")}
    called |= {name for space, colons, name in triples if (space, colons) == ("AscendC", "::")}
    templated = {name for _, name, after in triples if after == "<"}
    headers.update(["math.h"] * any(_C_MATHS.fullmatch(name) for name in called & {*lacking}))
    headers.update(["tuple"] * bool(called & {"MakeCoord", "MakeShape", "MakeStride", "MakeLayout"}))
    uses_matmul = any(map(_OF_MATMUL.fullmatch, set(words)))

    named, declared = {*words, *["TCubeTiling"] * uses_matmul}, list[str]()
    for name, text in reversed(DECLARATIONS.items()):
        if name in named:
            named.update(re.findall(r"\w+", text))
            declared.insert(0, text)
    calls = sorted(name for name in (called & CALLS.keys()) - _WRITTEN_OUT | {*lacking} if not _C_MATHS.fullmatch(name))
    tilings = [name for name in DECLARATIONS if name in named and name.endswith("Tiling")]
    everywhere = [name for name in calls if (name.islower() and name not in own) or name == "PRINTF" or name in lacking]
    lines = [
        _WATCH_MEMORY,
        *(f"#include <{name}>" for name in sorted(headers)),
        f"#define NPUSIM_IS_CUBE {int(is_cube)}\n#define NPUSIM_CUBE_ONLY {int(cube_only)}",
        '#include "kernel_operator.h"\n#include "scalar.h"',
        *(INTERNAL[name] for name in sorted(internal)),
        "namespace std {}\nnamespace AscendC {",
        "namespace Std { using namespace std; }",
        *declared,
        *(_declare(name, name in templated) for name in calls),
        f"namespace tiling {{ {' '.join(f'using AscendC::{name};' for name in tilings)} }}\n}}",
        *(f"using AscendC::{name};" for name in tilings + everywhere),
        *['#include "matmul.h"'] * uses_matmul,
        # C's headers have macros, such as INT_MAX, that a kernel may define for itself.
        *sorted({f"#undef {name}" for _, name, after in triples if after == "=" and _OF_MACRO.fullmatch(name)}),
    ]
    return "\n".join(lines) + "\n"


def as_function(name: str, number: int, file: int, line: int) -> str:
    """A call that is passed as a function takes the parameters that are wanted of it, and is told at this line."""
    body = f'npusim::send("{name}", npusim::Site("{file}", {line}), {{}}, {{args...}});'
    function = f"template <class = void, auto..., class... P> void {name}_{number}(P... args) {{ {body} }}"
    return f"namespace AscendC {{ {function} }}\nusing AscendC::{name}_{number};\n"


def _declare(name: str, templated: bool) -> str:
    count = max((len(form.kinds) + 2 for form in CALLS.get(name, ())), default=_MOST_ARGUMENTS // 2)
    names = [f"a{number}" for number in range(_MOST_ARGUMENTS if name == "PRINTF" else count)]
    parameters = "".join(f"const npusim::Arg& {each} = npusim::absent, " for each in names)
    return "\n".join(
        f"template <{taken}> npusim::Unknown {name}({parameters}NPUSIM_HERE) {{ "
        f'npusim::send("{name}", site, {{{sent}}}, {{{", ".join(names)}}}); return {{}}; }}'
        for taken, form in _TEMPLATES[: None if templated else 1]
        for sent in [re.sub(r"N\((\w)\)", r"npusim::name_of<\1>", form)]
    )
