"""What a user gives as a run, and the keys that they override, as one document. Its keys are not yet checked."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from npusim.errors import Site, error, suggest
from npusim.files.documents import Document, load_yaml
from npusim.files.schema import describe
from npusim.frontends.args import split_kernel
from npusim.frontends.table import choose
from npusim.kernels import KERNELS, builtin
from npusim.runner.runfile import Expected
from npusim.runner.steps import step_name, unrolled, written_at

Source = str | PathLike[str] | Mapping[str, Any] | Document


def load_document(source: Source, overrides: Mapping[str, Any] | None = None) -> Document:
    """Read a run file, a kernel that needs none, or a dict of keys. `overrides` maps dotted keys to new values."""
    if isinstance(source, Mapping):
        source = Document.from_dict(source)
    elif (front_end := choose({"kernel": source})) and front_end.runs_alone:
        source = Document({"kernel": str(source)}, lines=Site(str(source), 0))
    elif isinstance(source, str | PathLike):
        if split_kernel(source)[0].endswith(".py") or (front_end and front_end.suffixes):
            kernel = source if front_end and front_end.suffixes else "file.py:function"
            raise error("input", f"'{source}' is not a run file. Write one, with 'kernel: {kernel}' in it")
        source = _load_file(source)
    elif not isinstance(source, Document):
        raise error("input", f"a run is the path of a YAML file or a dict, not {describe(source)}")
    if not isinstance(overrides or {}, Mapping):
        raise error("input", "overrides maps dotted keys to values, as in {'params.m': 512}")
    for key, value in (overrides or {}).items():
        source = override(source, str(key), value)
    return source


def source_name(source: object, otherwise: str) -> str:
    """The path that a run was given by, if it was."""
    path = source.path if isinstance(source, Document) else source
    return str(path) if isinstance(path, str | PathLike) else otherwise


def _load_file(path: str | PathLike[str]) -> Document:
    suffix = Path(path).suffix.lower()
    if suffix in (".onnx", ".xlsx", ".xls"):
        what = "ONNX models" if suffix == ".onnx" else "spreadsheets"
        advice = "List the layers in a .csv file, in SCALE-Sim's format, or as the steps of a run file"
        raise error("input", f"npusim does not read {what} such as '{path}'. {advice}")
    if suffix in (".csv", ".tsv"):
        from npusim.runner.layers import load_layers

        return load_layers(path)
    document = load_yaml(path)
    if "model_type" in document.data:
        raise error("input", f"'{path}' is a model's config, and no run file. Time it with `npusim model`")
    return document


def override(document: Document, key: str, value: object, origin: str = "--set") -> Document:
    """`Document.override`, in which a step may go by its name or be `*`, and a tensor's name may hold dots."""
    top, _, rest = key.strip().partition(".")
    if top == "steps" and rest:
        return _override_in_steps(document, key, value, origin)
    if top in ("inputs", "expect") and rest and isinstance(tensors := document.data.get(top) or {}, Mapping):
        name, _, inner = rest.rpartition(".")
        entry = tensors.get(name)
        if not (top == "expect" and name and inner in Expected.model_fields):
            name, entry = rest, None
        long_form = entry if isinstance(entry, Mapping | None) else {"file": entry}
        document = replace(document, data={**document.data, top: {**tensors, name: long_form}})
    return document.override(key, value, origin)


def _override_in_steps(document: Document, key: str, value: object, origin: str) -> Document:
    rest = key.strip().partition(".")[2]
    steps = document.data.get("steps")
    listed = isinstance(steps, list | tuple) and all(isinstance(step, Mapping) for step in steps)
    which, _, inner = rest.partition(".")
    site, taken = Site(f"{origin} {key}", 0), Counter[str]()
    if steps is None and not which.isdecimal():
        raise error("input", "this run has no steps. Its own keys are such as params.m", site)
    if not (steps and listed) or (which.isdecimal() and int(which) < len(steps)):
        return document.override(key, value, origin)
    launches = [(".".join(map(str, path)), written_at(document, path)) for path, _ in unrolled(document)]
    if which == "*":
        chosen = [path for path, step in dict(launches).items() if _has(step, inner.split("."))]
        if not chosen and (not inner or inner.startswith("params.")):
            raise error("input", f"no step has '{inner}'", site)
        keys = [f"{path}.{inner}" for path in chosen or dict(launches)]
    else:
        names = {step_name(step.get("name"), step.get("kernel"), taken): path for path, step in launches}
        names |= {str(it["name"]): f"steps.{at}" for at, it in enumerate(steps) if it.get("steps") and it.get("name")}
        found = [name for name in names if f"{rest}.".startswith(f"{name}.")]  # a name may hold dots
        if not found:
            advice = f"They count from 0 to {len(steps) - 1}." if which.isdecimal() else suggest(which, names)
            raise error("input", f"there is no step '{which}'. {advice}", site)
        name = max(found, key=len)
        keys = [f"{names[name]}{rest.removeprefix(name)}"]
    for each in keys:
        document = document.override(each, value, origin)
    return document


def _has(step: Mapping[str, Any], path: list[str]) -> bool:
    """Whether a step writes a key, or leaves it to a default of its built-in kernel."""
    kernel = str(step.get("kernel")).strip().lower()
    if path[0] == "params" and path[1:] and kernel in KERNELS and path[1] in builtin(kernel).parameters():
        return True
    data: Any = step
    for key in path:
        if isinstance(data, list | tuple):
            data = {str(number): item for number, item in enumerate(data)}
        if not isinstance(data, Mapping) or key not in data:
            return False
        data = data[key]
    return True
