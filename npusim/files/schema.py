"""The base of every model that people write as YAML, and checking data against one, with each mistake at its line."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from numbers import Integral
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from npusim.errors import Diagnostic, InputError, Site, error, suggest

Key = str | int

_SIZE = re.compile(
    r"([-+]?(?:\d+(?:_\d+)*(?:\.\d+)?|\.\d+)(?:e[-+]?\d{1,2})?)\s*(?:([kmgt])(?:i?b)?|b|bytes)?", re.IGNORECASE
)
MAX_REPORTED = 10
_MAX_EXAMINED = 10_000
"""The details of a mistake take a kilobyte, and a wrong file can hold millions."""
_EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text",
    "list": "a list, such as [1, 2]",
    "tuple": "a list, such as [1, 2]",
    "dict": "a mapping of keys to values",
    "model": "a mapping of keys to values",
}

M = TypeVar("M", bound=BaseModel)


def describe(value: object) -> str:
    """A value as a message shows it: spelt as in YAML, and short."""
    if isinstance(value, Mapping | list | tuple):
        return "a mapping" if isinstance(value, Mapping) else "a list"
    if value is None or isinstance(value, bool):
        return "empty" if value is None else str(value).lower()
    text = f"'{value}'" if isinstance(value, str) else str(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _as_integer(value: object) -> object:
    """An int for anything that spells one. Booleans become words, which no number accepts."""
    if isinstance(value, bool):
        return describe(value)
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, str) and re.fullmatch(r"\s*[-+]?\d+(\.\d*)?[eE]\+?\d{1,2}\s*", value):
        return float(value)
    return value


def _bytes(value: object) -> object:
    if not isinstance(value, str):
        return _as_integer(value)
    match = _SIZE.fullmatch(value.strip())
    if not match:
        raise ValueError(f"{describe(value)} is not a size. Write bytes, or a number with KB, MB or GB, such as 512KB")
    size = float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower())
    return round(size) if match[2] else size


Size = Annotated[int, Field(ge=0, le=2**50), BeforeValidator(_bytes, json_schema_input_type=int | str)]
"""Bytes. `512KB`, `512 KiB` and `1.5MB` are all binary."""

Count = Annotated[int, Field(gt=0), BeforeValidator(_as_integer)]
"""A positive whole number, which may be written `1e3` or quoted."""


def _unwrap(annotation: Any) -> Any:
    """An annotation without its constraints and without `| None`."""
    if (origin := get_origin(annotation)) is Annotated:
        return _unwrap(get_args(annotation)[0])
    if origin in (Union, UnionType):
        options = [option for option in get_args(annotation) if option is not type(None)]
        return _unwrap(options[0]) if len(options) == 1 else annotation
    return annotation


def _normalise(value: Any, annotation: Any) -> Any:
    """Respell a value as its annotation wants it: names in their proper case, and numbers as numbers."""
    annotation = annotation if annotation.__class__ is type else _unwrap(annotation)
    if annotation in (int, float):
        return value if value.__class__ in (int, float) else _as_integer(value)
    origin, inner = get_origin(annotation), get_args(annotation)
    if annotation is str and type(value) in (int, float):
        return str(value)
    if origin is Literal and isinstance(value, str) and value not in inner:
        return next((name for name in inner if str(name).lower() == value.strip().lower()), value)
    if origin is dict and isinstance(value, Mapping):
        entries = {_normalise(key, inner[0]): _normalise(item, inner[1]) for key, item in value.items()}
        if len(entries) < len(value):
            raise ValueError("a name is given twice, in different letter case")
        return entries
    if origin in (list, tuple) and isinstance(value, list | tuple):
        kinds = inner if len(inner) == len(value) and ... not in inner else inner[:1] * len(value)
        return [_normalise(item, kind) for item, kind in zip(value, kinds, strict=True)]
    if origin in (Union, UnionType):
        for option in inner:
            if _unwrap(option) not in (str, int, float) or (isinstance(value, bool) and bool not in inner):
                value = _normalise(value, option)
    return value


class BadEntry(ValueError):
    """Raised by the validator of a whole table to blame one key of it, as `BadEntry("ub", "must be ...")`."""

    def __init__(self, key: str, problem: str, joint: str = " ") -> None:
        super().__init__(key, problem)
        self.joint = joint


class Model(BaseModel):
    """Refuses unknown keys, infinities and booleans for numbers, and takes fixed names in any letter case."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")  # one for each field would add a tenth to the time that npusim takes to start
    @classmethod
    def _respell(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        respelt = dict(data)
        for key, annotation in _annotations(cls).items():
            if key in data:
                try:
                    respelt[key] = _normalise(data[key], annotation)
                except ValueError as fault:
                    raise BadEntry(key, str(fault), ": ") from None
        return respelt


@lru_cache(256)
def _annotations(model_class: type[BaseModel]) -> dict[str, Any]:
    """By every key that a field may be given under."""
    return {
        key: _unwrap(field.annotation)
        for name, field in model_class.model_fields.items()
        for key in getattr(field.validation_alias, "choices", [field.alias or name])
    }


def validate(
    model_class: type[M],
    data: object,
    locate: Callable[..., Site | None],
    prefix: tuple[Key, ...] = (),
    extra_keys: tuple[str, ...] = (),
) -> M:
    """Build a model, or raise an InputError that lists each mistake.

    `locate` gives the line of a key path. `prefix` is the key path of `data` itself.
    `extra_keys` are valid keys that the caller has already taken out.
    """
    try:
        return model_class.model_validate(data)
    except ValidationError as failure:
        if failure.error_count() > _MAX_EXAMINED:
            message = f"{dotted(prefix) or 'the file'} holds {failure.error_count():,} mistakes, too many to list"
            raise error("input", message, locate(*prefix)) from None
        details = failure.errors(include_url=False)
    # A misspelt key also leaves the right one missing, which would be the same mistake told twice.
    misspelt = {detail["loc"][:-1] for detail in details if detail["type"] == "extra_forbidden"}
    found: dict[tuple[Key, ...], Diagnostic] = {}
    for detail in details:
        if len(found) < MAX_REPORTED and not (detail["type"] == "missing" and detail["loc"][:-1] in misspelt):
            cause = detail.get("ctx", {}).get("error")
            entry = cause.args[:1] if isinstance(cause, BadEntry) else ()
            path, parent, annotation = _follow(model_class, (*detail["loc"], *entry))
            path = (*prefix, *path)
            site = locate(*path)
            valid_keys = [*_fields(parent), *(extra_keys if parent is model_class else ())]
            message = _misplaced(detail, path, parent) or _explain(detail, path, valid_keys, parent, annotation)
            found.setdefault(path, Diagnostic("input", message, (str(site),) if site else ()))
    raise InputError(*found.values())


def dotted(path: tuple[Key, ...]) -> str:
    """A key path as people write it."""
    return ".".join(map(str, path))


def is_table_entry(model_class: type[BaseModel], path: tuple[Key, ...]) -> bool:
    """Whether a key path ends in a table, whose entries come and go, rather than in a model's fixed key."""
    return get_origin(_follow(model_class, path)[1]) is dict


def sections_with(model_class: Any, key: Key) -> list[str]:
    """The sections of a model that have this key."""
    sections = []
    for name, annotation in _fields(model_class).items():
        inner = _unwrap(annotation)
        if key in (get_args(_unwrap(get_args(inner)[0])) if get_origin(inner) is dict else _fields(inner)):
            sections.append(name)
    return sections


def _fields(annotation: Any) -> dict[str, Any]:
    """A model's annotations by key, and nothing for any other type."""
    fields = getattr(annotation, "model_fields", {})
    return {field.alias or name: field.annotation for name, field in fields.items()}


def _follow(model_class: type[BaseModel], location: tuple[Key, ...]) -> tuple[tuple[Key, ...], Any, Any]:
    """The key path in one of pydantic's locations, the type that holds its last key, and the type wanted there."""
    path: list[Key] = []
    parent: Any = None
    annotation: Any = model_class
    for step in location:
        origin, inner = get_origin(annotation), get_args(annotation)
        if step == "[key]":
            annotation = _unwrap(get_args(parent)[0])
        elif origin in (Union, UnionType):  # pydantic adds a step that names the alternative it tried
            options = map(_unwrap, inner)
            annotation = next((o for o in options if getattr(o, "__name__", "?").lower() in str(step).lower()), None)
        else:
            path.append(step)
            parent = annotation
            annotation = _unwrap(
                inner[origin is dict] if origin in (dict, list, tuple) and inner else _fields(annotation).get(str(step))
            )
    return tuple(path), parent, annotation


def _misplaced(detail: ErrorDetails, path: tuple[Key, ...], parent: Any) -> str | None:
    """For an unknown key that is right one level down, as `hbm_gbps` is within `memory`."""
    if detail["type"] != "extra_forbidden":
        return None
    places = [f"'{dotted((*path[:-1], name, path[-1]))}'" for name in sections_with(parent, path[-1])]
    return f"unknown key '{dotted(path)}'. Did you mean {' or '.join(places)}?" if places else None


def _explain(detail: ErrorDetails, path: tuple[Key, ...], valid_keys: list[str], parent: Any, annotation: Any) -> str:
    kind, value, limits = detail["type"], detail["input"], detail.get("ctx", {})
    key = dotted(path) or "the file"
    if kind == "extra_forbidden":
        return f"unknown key '{key}'. {suggest(path[-1], valid_keys)}"
    if kind == "missing" and isinstance(path[-1], str):
        return f"'{key}' is missing"
    if kind == "missing":
        wanted = f": it takes {len(get_args(parent))}" if get_origin(parent) is tuple else ""
        return f"{dotted(path[:-1])} has too few items{wanted}"
    if kind == "literal_error" and get_origin(annotation) is Literal:
        advice = suggest(value, map(str, get_args(annotation)))
        if detail["loc"][-1] == "[key]":
            return f"unknown key '{key}'. {advice}"
        return f"{key} cannot be {describe(value)}. {advice}"
    if isinstance(limits.get("error"), BadEntry):
        return f"{key}{limits['error'].joint}{limits['error'].args[1]}"
    if kind == "value_error":
        return f"{key}: {limits['error']}" if path else str(limits["error"])
    for limit, words in (("gt", "more than"), ("ge", "at least"), ("lt", "less than"), ("le", "at most")):
        if limit in limits:
            return f"{key} must be {words} {str(limits[limit]).removesuffix('.0')}, but is {describe(value)}"
    if expected := _EXPECTED.get(kind.partition("_")[0]):
        return f"{key} must be {expected}, but is {describe(value)}{_spelling_hint(value)}"
    if kind == "too_short" and not value:
        return f"{key} is an empty list"
    return f"{key}: {detail['msg'][0].lower()}{detail['msg'][1:]}"


def _spelling_hint(value: object) -> str:
    text = value if isinstance(value, str) else ""
    if re.fullmatch(r"\d{1,3}(,\d{3})+", text):
        return f". Write a number without commas, as {text.replace(',', '')}, and a list in square brackets"
    return ". A list is written in square brackets, as [4, 5]" if re.match(r"\(\d|\d+\s*[x×,]\s*\d", text) else ""
