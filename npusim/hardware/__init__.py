"""Chips as data: the model of a chip, the presets in configs/, and users' changes to them."""

from npusim.hardware.loading import DEFAULT_PRESET, load_hardware, preset_names, presets
from npusim.hardware.model import Hardware

__all__ = ["DEFAULT_PRESET", "Hardware", "load_hardware", "preset_names", "presets"]
