"""The base of every model that people write as YAML, and the spellings that it accepts."""

import re
from collections.abc import Mapping
from numbers import Integral
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator

Key = str | int

_SIZE = re.compile(
    r"([-+]?(?:\d+(?:_\d+)*(?:\.\d+)?|\.\d+)(?:e[-+]?\d{1,2})?)\s*(?:([kmgt])(?:i?b)?|b|bytes)?", re.IGNORECASE
)


def describe(value: object) -> str:
    """A value as a message shows it: spelt as in YAML, and short."""
    if isinstance(value, Mapping | list | tuple):
        return "a mapping" if isinstance(value, Mapping) else "a list"
    if value is None or isinstance(value, bool):
        return "empty" if value is None else str(value).lower()
    text = f"'{value}'" if isinstance(value, str) else str(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _whole(value: object) -> object:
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
        return _whole(value)
    match = _SIZE.fullmatch(value.strip())
    if not match:
        raise ValueError(f"{describe(value)} is not a size. Write bytes, or a number with KB, MB or GB, such as 512KB")
    size = float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower())
    return round(size) if match[2] else size


Size = Annotated[int, Field(ge=0, le=2**50), BeforeValidator(_bytes, json_schema_input_type=int | str)]
"""Bytes. `512KB`, `512 KiB` and `1.5MB` are all binary."""

Count = Annotated[int, Field(gt=0), BeforeValidator(_whole)]
"""A positive whole number, which may be written `1e3` or quoted."""


def bare(annotation: Any) -> Any:
    """An annotation without its constraints and without `| None`."""
    if get_origin(annotation) is Annotated:
        return bare(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        options = [option for option in get_args(annotation) if option is not type(None)]
        return bare(options[0]) if len(options) == 1 else annotation
    return annotation


def _tidy(value: Any, annotation: Any) -> Any:
    """Respell a value as its annotation wants it: names in their proper case, and numbers as numbers."""
    annotation = bare(annotation)
    origin, inner = get_origin(annotation), get_args(annotation)
    if annotation in (int, float):
        return _whole(value)
    if annotation is str and type(value) in (int, float):
        return str(value)
    if origin is Literal and isinstance(value, str):
        return next((name for name in inner if str(name).lower() == value.strip().lower()), value)
    if origin is dict and isinstance(value, Mapping):
        tidied = {_tidy(key, inner[0]): _tidy(item, inner[1]) for key, item in value.items()}
        if len(tidied) < len(value):
            raise ValueError("a name is given twice, in different letter case")
        return tidied
    if origin in (list, tuple) and isinstance(value, list | tuple):
        kinds = inner if len(inner) == len(value) and ... not in inner else inner[:1] * len(value)
        return [_tidy(item, kind) for item, kind in zip(value, kinds, strict=True)]
    if origin in (Union, UnionType):
        for option in inner:
            if bare(option) not in (str, int, float) or (isinstance(value, bool) and bool not in inner):
                value = _tidy(value, option)
    return value


class BadEntry(ValueError):
    """Raised by the validator of a whole table to blame one key of it, as `BadEntry("ub", "must be ...")`."""


class Model(BaseModel):
    """Refuses unknown keys, infinities and booleans for numbers, and takes fixed names in any letter case."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _respell(cls, value: object, info: ValidationInfo) -> object:
        return _tidy(value, cls.model_fields[str(info.field_name)].annotation)
