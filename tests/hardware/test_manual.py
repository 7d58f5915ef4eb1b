"""What the manual and `npusim list` say of hardware matches the model and the presets."""

import json

from npusim.cli import main
from npusim.files.reading import CONFIGS
from npusim.hardware import Hardware, presets

PAGE = (CONFIGS.parent / "docs" / "hardware.md").read_text(encoding="utf-8")


def test_every_key_is_described(capsys):
    schema = Hardware.model_json_schema()
    keys = {key for model in (schema, *schema["$defs"].values()) for key in model["properties"]}
    assert main(["list", "keys", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)["keys"]
    assert keys - {part for key in listed for part in key.split(".")} == set()
    assert listed["cube.m"]["default"] == 16 and listed["paths.NAME.pipe"]["required"]


def test_the_table_of_presets_is_true():
    for name, chip in presets().items():
        cores = f"{chip.cube_cores} coupled" if chip.coupled else f"{chip.cube_cores} / {chip.vector_cores}"
        buffers = " / ".join(str(chip.buffers[space] >> 10) for space in ("l1", "l0c", "ub"))
        assert (
            f"| `{name}` | {cores} | {chip.clock_mhz:g} | {buffers} | {chip.memory.l2_size >> 20 or 'none'} |" in PAGE
        )
