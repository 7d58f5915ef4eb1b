"""How one chip differs from another, in dotted keys."""

from collections.abc import Iterator
from typing import Any

from npusim.hardware.loading import LABELS, load_hardware, presets
from npusim.hardware.model import Hardware


def differences(old: Hardware, new: Hardware) -> dict[str, tuple[Any, Any]]:
    """Both values of each figure that differs, with None where a chip lacks the key. Labels are left out."""
    before, after = (chip.model_dump(mode="json", exclude=LABELS) for chip in (old, new))
    return dict(_differences(before, after, ""))


def changes_from(preset: str, chip: Hardware) -> dict[str, Any]:
    """The figures that turn a preset into this chip."""
    return {key: new for key, (_, new) in differences(load_hardware(preset), chip).items()}


def nearest_preset(chip: Hardware) -> str:
    """The preset that differs from a chip in the fewest figures."""
    return min(presets(), key=lambda name: (len(changes_from(name, chip)), name != chip.name))


def as_spec(chip: Hardware) -> str | dict[str, Any]:
    """What `load_hardware` reads as this chip: a preset's name, or the nearest preset with dotted changes."""
    nearest = nearest_preset(chip)
    changes = {key: new for key, (_, new) in _differences(load_hardware(nearest).model_dump(), chip.model_dump(), "")}
    return {"base": nearest, **changes} if changes else nearest


def _differences(old: dict[str, Any], new: dict[str, Any], prefix: str) -> Iterator[tuple[str, tuple[Any, Any]]]:
    for key in {**old, **new}:
        if isinstance(old.get(key), dict) and isinstance(new.get(key), dict):
            yield from _differences(old[key], new[key], f"{prefix}{key}.")
        elif old.get(key) != new.get(key):
            yield prefix + key, (old.get(key), new.get(key))
