"""`npusim copy`, and the bundled examples that it and `list` offer."""

import argparse
import re
import shlex
from os.path import commonpath, lexists
from pathlib import Path

from npusim.errors import error, suggest
from npusim.files.documents import load_yaml
from npusim.files.reading import CONFIGS, PROGRAMS, read_text
from npusim.files.writing import atomic_write
from npusim.hardware import preset_names
from npusim.runner.paths import files_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="an example or a preset, as 'npusim list' names it")
    parser.add_argument(
        "destination",
        nargs="?",
        default=".",
        type=Path,
        metavar="DEST",
        help="a folder, or a name that ends in .yaml; by default, the current folder",
    )


def execute(args: argparse.Namespace) -> int:
    name = example_name(args.name).removeprefix("configs/")
    known = examples()
    renamed = args.destination if args.destination.suffix.lower() in (".yaml", ".yml") else None
    folder = renamed.parent if renamed else args.destination
    if name in preset_names():
        main = renamed or folder / f"{name}.yaml"
        contents = {main: _editable_preset(name).encode()}
        advice = f"Edit it, and name it in a run file as 'hardware: {main}'."
    elif name in known:
        sources = [file.resolve() for file in files_of(load_yaml(known[name]))]
        root = commonpath([source.parent for source in sources])
        targets = [folder / source.relative_to(root) for source in sources]
        main = targets[0] = targets[0].with_name(renamed.name) if renamed else targets[0]
        contents = {target: source.read_bytes() for target, source in zip(targets, sources, strict=True)}
        advice = f"Run it with: npusim run {shlex.quote(str(main))}"
    else:
        raise error("input", f"there is no example or preset '{args.name}'. {suggest(name, [*known, *preset_names()])}")
    _write_new(contents)
    print(advice)
    return 0


def _editable_preset(name: str) -> str:
    """A preset's file without its name and its claim to be measured, which edits would make untrue."""
    text = re.sub(r"^name:.*\n", "", read_text(CONFIGS / f"{name}.yaml"), flags=re.MULTILINE)
    return re.sub(r"^measured:.*", "measured: false", text, flags=re.MULTILINE)


def _write_new(contents: dict[Path, bytes]) -> None:
    """Write all of the files or, if that would change one that exists, none."""
    for path, content in contents.items():
        if lexists(path) and not (path.is_file() and path.read_bytes() == content):
            raise error("input", f"'{path}' exists and differs, so nothing was copied. Give another destination")
    for path, content in contents.items():
        if lexists(path):
            print(f"{path} is already there")
            continue
        with atomic_write(path, "wb") as file:
            file.write(content)
        print(f"wrote {path}")


def examples() -> dict[str, Path]:
    """Each run file by its name, such as `matmul` or `large/matmul_4096`."""
    found = {path.relative_to(PROGRAMS).with_suffix("").as_posix(): path for path in PROGRAMS.rglob("*.yaml")}
    return {name: found[name] for name in sorted(found, key=lambda name: (name.rpartition("/")[0], name))}


def example_name(written: str) -> str:
    """The name in `Matmul` or `programs/matmul.yaml`."""
    return written.lower().removeprefix("programs/").removesuffix(".yaml")


def headline(path: Path) -> str:
    """The first sentence of the comment that opens a file."""
    comment = re.match(r"(#.*\n)*", read_text(path))
    text = " ".join(line.lstrip("# ") for line in comment[0].splitlines()) if comment else ""
    return re.split(r"(?<=\.) (?=[A-Z0-9`])", text)[0].removesuffix(".")
