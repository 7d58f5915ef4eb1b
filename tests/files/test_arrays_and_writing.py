"""`.npy` files in, and any file out."""

import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

from npusim.errors import InputError, Site
from npusim.files.documents import load_yaml
from npusim.files.reading import load_npy
from npusim.files.writing import atomic_write, check_outputs, csv_cell, safe_name, write_yaml

VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize("saved", [VALUES, np.asfortranarray(VALUES), np.asfortranarray(VALUES.astype(">f4"))])
def test_order_and_endianness_do_not_matter(tmp_path, saved):
    np.save(tmp_path / "数据 a.npy", saved)
    loaded = load_npy(tmp_path / "数据 a.npy")
    assert (loaded.shape, loaded.dtype, loaded.flags.c_contiguous) == (VALUES.shape, VALUES.dtype, True)
    assert loaded.tobytes() == VALUES.tobytes()


@pytest.mark.parametrize("saved", [np.float32(2), np.zeros((0, 3)), np.array([True, False])], ids=repr)
def test_a_loaded_array_is_a_plain_copy_whatever_its_shape(tmp_path, saved):
    np.save(tmp_path / "x.npy", saved)
    loaded = load_npy(tmp_path / "x.npy")
    (tmp_path / "x.npy").write_bytes(b"")
    assert type(loaded) is np.ndarray and loaded.flags.writeable
    np.testing.assert_array_equal(loaded, saved, strict=True)


def header(descr="<f4", shape=(1,)):
    fields = {"descr": descr, "fortran_order": False, "shape": shape}
    return lambda file: (np.lib.format.write_array_header_1_0(file, fields), file.write(bytes(8)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda file: np.save(file, np.array([print], dtype=object)), "does not hold real numbers"),
        (lambda file: np.save(file, np.zeros(2, "V2")), "values in float32"),
        (header("<f1"), "values in float32"),  # as ml_dtypes saves float8_e5m2
        (lambda file: np.savez(file, VALUES), "not a .npy file"),
        (lambda file: None, "not a .npy file"),
        (lambda file: file.write(b"\x93NUMPY\x01\x00\x04\x00{'a:"), "damaged"),
        (header(()), "damaged"),
        (header(shape=(1,) * 65), "damaged"),
        (header(shape=(-1,)), "damaged"),
        (header(shape=(3,)), "cut short"),
        (header(shape=(10**6, 10**6)), "cut short"),
        (header(shape=(2**32, 2**32)), "damaged"),
        (header(shape=(10**30,)), "damaged"),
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


@pytest.mark.parametrize("text", ["1e3", "1E-3", "010", "09", "0X1F", "1_000", ".NaN", "tRUE", "no", "~", "", "名: a"])
def test_written_yaml_reads_back_equal(tmp_path, text):
    data = {"params": {"tag": text, text: [text, 1e-5, 1e20, 1000.0, None]}, "name": text}
    write_yaml(tmp_path / "a.yaml", data, "tune.")
    assert repr(load_yaml(tmp_path / "a.yaml").data) == repr(data)


def allowed(path, named):
    """Whether a file may be replaced, by the early check and by the write alike."""
    before = path.read_bytes()
    try:
        check_outputs([path] * named, [], [path] * (not named))
    except InputError:
        with pytest.raises(InputError, match="so it stays"):
            write_yaml(path, {"new": 1}, "tune.", named)
        assert path.read_bytes() == before
        return False
    write_yaml(path, {"new": 1}, "tune.", named)
    return load_yaml(path).data == {"new": 1}


@pytest.mark.parametrize(
    ("content", "if_named", "if_unnamed"),
    [
        (b"kernel: matmul\nhardware:\n  base: textbook\n", True, False),
        (b"\x89PNG\r\n", True, False),
        (b"", True, False),
        (b"{buffers: {ub: 256KB}, base: ascend910b2}", False, False),
        ("base: textbook\r\n".encode("utf-16"), False, False),
        (b"base: textbook\nbuffers: {ub: 256KB\n", False, False),
        (b"name: whole\nclock_mhz: 1000\n", False, False),
        (b"# Written by npusim tune: 1,234 cycles.\nkernel: matmul\n", True, True),  # as release 1.0.0 wrote them
        (b"# Written by `npusim calibrate`. The figures below are fitted.\nbase: textbook\n", True, True),
    ],
)
def test_which_files_may_be_replaced(tmp_path, content, if_named, if_unnamed):
    for named, expected in ((True, if_named), (False, if_unnamed)):
        (tmp_path / "a.yaml").write_bytes(content)
        assert allowed(tmp_path / "a.yaml", named) == expected


@pytest.mark.parametrize(
    ("old", "new", "ours"),
    [(b"", b"", True), (b"\n", b"\r\n", True), (b"700", b"701", False), (b"700", b"700 #", False)],
)
def test_a_written_file_becomes_the_users_once_edited(tmp_path, old, new, ours):
    path = tmp_path / "mine.yaml"
    write_yaml(path, {"base": "textbook", "launch.cycles": 700}, "calibrate.")
    head, _, body = path.read_bytes().partition(b"base")
    path.write_bytes(head + b"base" + body.replace(old, new))
    assert allowed(path, named=True) == ours


def test_an_input_is_known_under_another_name(tmp_path):
    write_yaml(tmp_path / "a.yaml", {"kernel": "matmul"}, "tune.")
    (tmp_path / "link.yaml").symlink_to("a.yaml")
    with pytest.raises(InputError, match="a file that the run reads"):
        check_outputs([tmp_path / "a.yaml"], [tmp_path / "link.yaml"])


@pytest.mark.filterwarnings("ignore")
def test_a_cut_or_altered_array_is_read_or_refused_cleanly(tmp_path):
    np.save(path := tmp_path / "x.npy", VALUES)
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place])
        with pytest.raises(InputError):
            load_npy(path)
        path.write_bytes(whole[:place] + b"(9' \0"[place % 5 :][:1] + whole[place + 1 :])
        with suppress(InputError):
            assert load_npy(path).size <= VALUES.size
