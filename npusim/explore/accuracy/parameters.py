"""Which figures a fit may change: those that a user names, or those that the presets were fitted by."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveFloat

from npusim.errors import error, suggest
from npusim.explore.accuracy.fitting import Parameter
from npusim.explore.accuracy.prediction import changed
from npusim.files.documents import load_yaml, parse_value
from npusim.files.schema import Model, validate
from npusim.hardware import Hardware, load_hardware

PRESET_FIT = Path(__file__).with_name("presets.yaml")
USER_SPREAD = 3.5


class Figure(Model):
    prior: PositiveFloat
    spread: PositiveFloat = 1.0
    also: tuple[str, ...] = ()


class Family(Model):
    """Figures that the `chips` share. The first one's file holds them."""

    chips: list[str]
    figures: dict[str, Figure]


class PresetFit(Model):
    families: list[Family]


def preset_parameters() -> list[Parameter]:
    """They start where the presets stand."""
    document = load_yaml(PRESET_FIT)
    parameters = []
    for family in validate(PresetFit, document.data, document.where).families:
        values = real_figures(load_hardware(family.chips[0]))
        parameters += [
            Parameter((key, *figure.also), values[key], figure.prior, figure.spread, tuple(family.chips))
            for key, figure in family.figures.items()
        ]
    return parameters


def named_parameters(chip: Hardware, names: Sequence[str]) -> list[Parameter]:
    """Each name is a key, or KEY=START."""
    values, parameters = real_figures(chip), dict[str, Parameter]()
    for name in names:
        key, equals, text = (part.strip() for part in name.partition("="))
        if (key := key.lower()) not in values:
            advice = "Set it in a hardware file, or sweep it." if _has_key(chip, key) else suggest(key, values)
            raise error("input", f"'{key}' is not a rate or a time of {chip.name}. {advice}")
        if key in parameters:
            raise error("input", f"'{key}' is named twice")
        start = (
            real_figures(changed(chip, {key: parse_value(text, f"--fit {key}")})).get(key) if equals else values[key]
        )
        if not start:
            raise error("input", f"a fit scales a figure, so give '{key}' a start above zero, as in --fit {key}=10")
        parameters[key] = Parameter((key,), start, start, USER_SPREAD)
    return list(parameters.values())


def _has_key(chip: Hardware, key: str) -> bool:
    node = chip.model_dump()
    for name in key.split("."):
        if not isinstance(node, dict) or name not in node:
            return False
        node = node[name]
    return not isinstance(node, dict)


def real_figures(node: Any, prefix: str = "") -> dict[str, float]:
    """By dotted key, the figures that need not be whole numbers. One that is unset counts as 0."""
    found: dict[str, float] = {}
    fields = type(node).model_fields if isinstance(node, BaseModel) else {}
    for name, value in dict(node).items():
        if isinstance(value, BaseModel | dict):
            found |= real_figures(value, f"{prefix}{name}.")
        elif "float" in str(fields[name].annotation) if fields else isinstance(value, float):
            found[prefix + name] = float(value or 0)
    return found
