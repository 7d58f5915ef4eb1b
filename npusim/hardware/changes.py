"""A chip written the short way: as what differs from a preset."""

from collections.abc import Iterator
from typing import Any

from npusim.hardware.loading import presets
from npusim.hardware.model import Hardware


def as_spec(chip: Hardware) -> str | dict[str, Any]:
    """What `load_hardware` reads as this chip: a preset's name, or the nearest preset with dotted changes."""
    wanted = chip.model_dump()
    changes = {name: dict(_differences(preset.model_dump(), wanted, "")) for name, preset in presets().items()}
    nearest = min(changes, key=lambda name: len(changes[name]))
    return {"base": nearest, **changes[nearest]} if changes[nearest] else nearest


def _differences(old: dict[str, Any], new: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key in {**old, **new}:
        if isinstance(old.get(key), dict) and isinstance(new.get(key), dict):
            yield from _differences(old[key], new[key], f"{prefix}{key}.")
        elif old.get(key) != new.get(key):
            yield prefix + key, new.get(key)
