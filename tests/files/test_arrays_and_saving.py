"""`.npy` files in, and any file out."""

import subprocess
import sys

import numpy as np
import pytest

from npusim.errors import InputError, Site
from npusim.files.reading import load_npy
from npusim.files.writing import atomic_write, csv_cell, safe_name

VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize("saved", [VALUES, np.asfortranarray(VALUES), np.asfortranarray(VALUES.astype(">f4"))])
def test_order_and_endianness_do_not_matter(tmp_path, saved):
    np.save(tmp_path / "数据 a.npy", saved)
    loaded = load_npy(tmp_path / "数据 a.npy")
    assert (loaded.shape, loaded.dtype, loaded.flags.c_contiguous) == (VALUES.shape, VALUES.dtype, True)
    assert loaded.tobytes() == VALUES.tobytes()


def write_header_only(file):
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)})


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda file: np.save(file, np.array([print], dtype=object)), "holds object elements"),
        (lambda file: np.save(file, np.zeros(2, "V2")), "values in float32"),
        (lambda file: np.savez(file, VALUES), "not a .npy file"),
        (lambda file: None, "not a .npy file"),
        (write_header_only, "needs 4,000,000,000,000 bytes of data, and it has 0"),
    ],
)
def test_a_bad_array_is_refused_at_the_line_that_names_it(tmp_path, write, cause):
    with open(tmp_path / "x.npy", "wb") as file:
        write(file)
    with pytest.raises(InputError, match=f"run.yaml:4: .*{cause}"):
        load_npy(tmp_path / "x.npy", Site("run.yaml", 4))


def test_an_interrupted_save_leaves_the_good_file(tmp_path):
    with atomic_write(tmp_path / "out" / "a.txt") as file:
        file.write("good")
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "out" / "a.txt") as file:
        file.write("half")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in (tmp_path / "out").iterdir()} == {"a.txt": "good"}


def test_a_file_in_place_of_the_folder_is_named(tmp_path):
    (tmp_path / "out").touch()
    with pytest.raises(InputError, match="is not a folder"), atomic_write(tmp_path / "out" / "a.txt"):
        pass


def test_unsafe_names_stay_inside_and_apart(tmp_path):
    names = ["../x", "..", "/x", "a/b", "a\\b", "a_b", "C:x", "nul", "", "x" * 300, "x" * 301, "a\0b"]
    paths = {(tmp_path / safe_name(name)).resolve() for name in names}
    assert len(paths) == len(names)
    assert {path.parent for path in paths} == {tmp_path.resolve()}
    assert [safe_name(name) for name in ("c", "layer1.out", "输出")] == ["c", "layer1.out", "输出"]


def test_formulas_become_text_and_numbers_stay():
    cells = ["=1+1", "\t@SUM(A1)", "-2+3", "-2.5", -3, "fp16"]
    assert [csv_cell(cell) for cell in cells] == ["'=1+1", "'\t@SUM(A1)", "'-2+3", "-2.5", -3, "fp16"]


def test_a_link_to_redirected_stdout_is_written_through_and_not_replaced(tmp_path):
    link, code = tmp_path / "link", "with atomic_write('link') as file: file.write('a,b')"
    link.symlink_to("printed")
    with open(tmp_path / "printed", "w") as printed:
        command = [sys.executable, "-c", f"from npusim.files.writing import atomic_write\n{code}"]
        subprocess.run(command, cwd=tmp_path, stdout=printed, check=True)
    assert link.is_symlink() and link.read_text() == "a,b"


def test_a_replaced_file_keeps_its_permissions_and_a_read_only_one_stays(tmp_path):
    path = tmp_path / "a.txt"
    path.touch(0o600)
    with atomic_write(path) as file:
        file.write("good")
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o400)
    with pytest.raises(InputError, match="read-only"), atomic_write(path):
        pass
    assert path.read_text() == "good"
