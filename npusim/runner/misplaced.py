"""Keys at the top of a run file that belong to the chip or to the kernel."""

from npusim.files.documents import Document
from npusim.files.schema import MAX_REPORTED, homes_of
from npusim.hardware import Hardware
from npusim.kernels import KERNELS, builtin
from npusim.runner.runfile import RunFile

_CHIP_KEYS = {"base", *Hardware.model_fields} - {"name", "description"}  # those two would be meant of the run


def refuse_misplaced_keys(document: Document) -> None:
    """Say where such a key goes. Other unknown keys are left to validation."""
    valid = RunFile.model_fields
    unknown = [key for key in map(str, document.data) if key not in valid][:MAX_REPORTED]
    runs_nothing = document.data.keys().isdisjoint(("kernel", "streams", "steps", "hardware"))
    if document.path and runs_nothing and any(_home(key, document).startswith("hardware.") for key in unknown):
        raise document.error(f"this is a hardware file. Name it in a run file, as 'hardware: {document.path.name}'")
    for key in unknown:
        if home := _home(key, document):
            raise document.error(f"unknown key '{key}'. Did you mean '{home}'?", key)


def _home(key: str, document: Document) -> str:
    kernel, params = str(document.data.get("kernel")).strip().lower(), document.data.get("params")
    if (isinstance(params, dict) and key in params) or (kernel in KERNELS and key in builtin(kernel).parameters()):
        return f"params.{key}"
    if key.partition(".")[0] in _CHIP_KEYS:
        value = document.data[key]
        while isinstance(value, dict) and len(value) == 1:  # as --set buffers.l1 leaves it
            [(inner, value)] = value.items()
            key += f".{inner}"
        return f"hardware.{key}"
    homes = homes_of(Hardware, key)
    return f"hardware.{homes[0]}.{key}" if homes else ""
