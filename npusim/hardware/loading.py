"""From a preset's name, a file or a mapping of changes to a checked chip, and from a chip back to its changes."""

from collections.abc import Iterator, Mapping
from functools import cache
from os import PathLike
from os.path import isfile, realpath
from pathlib import Path
from typing import Any, NamedTuple

from npusim.errors import Site, suggest
from npusim.files.documents import MAX_DEPTH, Document, load_yaml
from npusim.files.reading import CONFIGS
from npusim.files.schema import Key, describe, dotted, is_table_entry, validate
from npusim.hardware.model import Hardware, proper_name

DEFAULT_PRESET = "ascend910b2"
MAX_BASES = 16
LABELS = {"name", "description", "measured", "unmeasured", "time_range"}
UNTIMED = LABELS | {"energy", "area"}

Spec = str | PathLike[str] | Mapping[str, Any] | Hardware | None
KeyPath = tuple[Key, ...]


def preset_names() -> list[str]:
    """The names of the bundled chips."""
    return sorted(path.stem for path in CONFIGS.glob("*.yaml"))


def presets() -> dict[str, Hardware]:
    """The bundled chips by name."""
    return {name: _preset(name) for name in preset_names()}


def load_hardware(spec: Spec = DEFAULT_PRESET, document: Document | None = None, key_path: KeyPath = ()) -> Hardware:
    """The chip that a preset's name, a file's path or `{base: ..., key: value}` describes.

    `document` and `key_path` say where `spec` was written, for errors and for relative paths.
    """
    if isinstance(spec, Hardware):
        return spec
    if name := _preset_name(DEFAULT_PRESET if spec is None and document is None else spec):
        return _preset(name)
    return _resolve(spec, _Origin(document or Document({}), key_path), ()).chip


def base_preset(spec: Spec, document: Document) -> str | None:
    """The preset to which a chip's bases lead, unless a file or an object describes the whole chip."""
    return _resolve(spec, _Origin(document, ()), ()).preset


class _Origin(NamedTuple):
    """A key of a document."""

    document: Document
    key_path: KeyPath

    def at(self, *keys: Key) -> "_Origin":
        return _Origin(self.document, (*self.key_path, *keys))

    def site(self) -> Site:
        return self.document.where(*self.key_path)

    def error(self, message: str) -> Exception:
        return self.document.error(message, *self.key_path)


class _Resolved(NamedTuple):
    """A chip, the mappings that were laid over one another to make it, and the preset that it started from."""

    chip: Hardware
    layers: tuple[tuple[Mapping[str, Any], _Origin], ...]
    preset: str | None = None


def _preset_name(spec: object) -> str | None:
    name = spec.strip().lower() if isinstance(spec, str) else None
    return name if name in preset_names() else None


def _preset(name: str) -> Hardware:
    return _resolve_preset(name).chip


@cache
def _resolve_preset(name: str) -> _Resolved:
    return _resolve_file(load_yaml(CONFIGS / f"{name}.yaml"), ())._replace(preset=name)


def _resolve(spec: object, origin: _Origin, parents: tuple[str, ...]) -> _Resolved:
    """`parents` are the files whose `base` led here."""
    if name := _preset_name(spec):
        return _resolve_preset(name)
    if isinstance(spec, Hardware):
        return _Resolved(spec, ())
    if isinstance(spec, Mapping):
        return _apply({"base": DEFAULT_PRESET, **spec} if _missing(spec) else spec, origin, parents)
    if not isinstance(spec, str | PathLike):
        raise origin.error(f"hardware must be a preset, a file or a mapping with 'base', but is {describe(spec)}")
    path = origin.document.folder / spec
    if not isfile(path) and Path(spec).name == spec and path.suffix.lower() not in (".yaml", ".yml", ".json"):
        raise origin.error(f"unknown hardware {describe(spec)}. {suggest(spec, preset_names())}")
    document = load_yaml(path, origin.site())
    if realpath(path) in parents:
        circle = " -> ".join(Path(file).name for file in (*parents, str(path)))
        raise origin.error(f"hardware files are based on each other in a circle: {circle}")
    if len(parents) == MAX_BASES:
        raise origin.error(f"more than {MAX_BASES} hardware files are based on one another")
    return _resolve_file(document, (*parents, realpath(path)))


def _resolve_file(document: Document, parents: tuple[str, ...]) -> _Resolved:
    assert document.path
    changes = {"name": document.path.stem, **document.data}
    if "base" not in changes and len(missing := _missing(changes)) > 1:  # a single one may be a misspelling
        advice = f"To change a preset, add a line such as 'base: {DEFAULT_PRESET}'"
        raise document.error(f"a file without 'base' describes a whole chip, but lacks {', '.join(missing)}. {advice}")
    return _apply(changes, _Origin(document, ()), parents)


def _missing(keys: Mapping[str, Any]) -> list[str]:
    """The keys that a whole chip would need besides these."""
    given = {str(key).lower().partition(".")[0] for key in keys}
    return [key for key, field in Hardware.model_fields.items() if field.is_required() and key not in given]


def _apply(changes: Mapping[str, Any], origin: _Origin, parents: tuple[str, ...]) -> _Resolved:
    """Lay a mapping over its `base`, if it has one."""
    changes = dict(changes)
    base = None
    if "base" in changes:
        if not isinstance(changes["base"], str | PathLike | Hardware):
            raise origin.at("base").error(f"base must be a preset or a file, but is {describe(changes['base'])}")
        base = _resolve(changes.pop("base"), origin.at("base"), parents)
    data = base.chip.model_dump() if base else {}
    layers = (*(base.layers if base else ()), (changes, origin))
    written: dict[KeyPath, _Origin] = {}
    for path, value, source in _settings(changes, (), origin):
        if isinstance(value, Mapping):
            _container(data, path)
        else:
            if path in written and source.site().line and written[path].site().line:
                raise source.error(f"'{dotted(path)}' is given twice, first at {written[path].site()}")
            written[path] = source
            _set(data, path, value, source)

    @cache
    def find_origins() -> dict[KeyPath, _Origin]:
        """Where each key was last written."""
        origins: dict[KeyPath, _Origin] = {}
        for settings, top in layers:
            origins[()] = top
            for path, _, source in _settings(settings, (), top):
                origins |= {path[:length]: source for length in range(1, len(path)) if path[:length] not in origins}
                origins[path] = source
        return origins

    def locate(*path: Key) -> Site:
        origins = find_origins()
        return next(origins[path[:n]] for n in range(len(path), -1, -1) if path[:n] in origins).site()

    chip = validate(Hardware, data, locate, extra_keys=("base",))
    if base and "measured" not in changes and chip.model_dump(exclude=UNTIMED) != base.chip.model_dump(exclude=UNTIMED):
        chip = chip.model_copy(update={"measured": False})
    return _Resolved(chip, layers, base.preset if base else None)


def _settings(changes: Mapping[str, Any], prefix: KeyPath, origin: _Origin) -> Iterator[tuple[KeyPath, Any, _Origin]]:
    """Every key of a mapping, nested or dotted, as a full path."""
    for key, value in changes.items():
        path = (*prefix, *(str(proper_name(step)) for step in str(key).split(".")))
        if len(path) > MAX_DEPTH:
            raise origin.error(f"hardware keys are nested more than {MAX_DEPTH} deep")
        yield path, value, origin.at(key)
        if isinstance(value, Mapping):
            yield from _settings(value, path, origin.at(key))


def _container(data: dict[Any, Any], path: KeyPath) -> dict[Any, Any]:
    for key in path:
        if not isinstance(data.get(key), dict):
            data[key] = {}
        data = data[key]
    return data


def _set(data: dict[Any, Any], path: KeyPath, value: object, source: _Origin) -> None:
    table, key = _container(data, path[:-1]), path[-1]
    if value is not None or not is_table_entry(Hardware, path):
        table[key] = value
    elif key in table:
        del table[key]
    else:
        raise source.error(f"null removes an entry, but {dotted(path[:-1])} has no '{key}'. {suggest(key, table)}")


def differences(old: Hardware, new: Hardware) -> dict[str, tuple[Any, Any]]:
    """Both values of each figure that differs, with None where a chip lacks the key. Labels are left out."""
    if old is new:
        return {}
    before, after = (chip.model_dump(mode="json", exclude=LABELS) for chip in (old, new))
    return dict(_differences(before, after, ""))


def changes_from(preset: str, chip: Hardware) -> dict[str, Any]:
    """The figures that turn a preset into this chip."""
    return {key: new for key, (_, new) in differences(load_hardware(preset), chip).items()}


def nearest_preset(chip: Hardware) -> str:
    """The preset that differs from a chip in the fewest figures. Those it lacks, as old files do, only break ties."""

    def distance(name: str) -> tuple[int, ...]:
        changes = changes_from(name, chip)
        labels = name != chip.name, _preset(name).description != chip.description
        return sum(value is not None for value in changes.values()), len(changes), *labels

    return min(preset_names(), key=distance)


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
