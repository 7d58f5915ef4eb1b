"""YAML as people save it, and as nobody should."""

import json
import pickle
import subprocess
import sys

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from npusim.errors import InputError
from npusim.files.documents import Document, load_yaml, parse_value

CLEAN = "kernel: matmul\nparams:\n  m: 1000\n  tile: [1, 2]\nstreams:\n  - {op: a}\n  - {op: b}\n"


@pytest.fixture(params=["libyaml", "python"])
def load(tmp_path, request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(yaml, "__with_libyaml__", False)
        monkeypatch.delattr(yaml, "CSafeLoader", raising=False)

    def load(content, name="run.yaml"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_yaml(tmp_path / name)

    return load


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace("\n", "  \n"),
        CLEAN.rstrip(),
        CLEAN + "---\n",
        CLEAN.replace("1000", "1e3"),
        CLEAN.replace("1000", "1_000"),
        CLEAN.replace("1000", "01000  # 行数"),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(load, saved):
    document = load(saved, "矩阵 乘法.yaml")
    assert json.dumps(document.data) == json.dumps(load(CLEAN).data)
    assert str(document.where("streams", 1, "op")) == "矩阵 乘法.yaml:7"


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("010", 10),
        ("0x200", 512),
        ("1e-5", 1e-5),
        ("2.0", 2.0),
        ("-.inf", float("-inf")),
        ("no", "no"),
        ("on", "on"),
        ("1:30", "1:30"),
        ("2024-01-02", "2024-01-02"),
        ("TRUE", True),
        ("'true'", "true"),
        ("~", None),
    ],
)
def test_scalars_avoid_the_traps_of_yaml_1_1(text, value):
    assert repr(parse_value(text)) == repr(value)


def test_where_falls_back_to_the_nearest_enclosing_key(load):
    document = pickle.loads(pickle.dumps(load(CLEAN)))
    paths = [("params",), ("params", "tile", 1), ("params", "absent"), ("streams", 0), ("absent",)]
    assert [document.where(*path).line for path in paths] == [2, 4, 2, 6, 1]


def test_a_block_of_one_line_keeps_its_own_line(load):
    assert load("params:\n\n  m: 1\n").where("params", "m").line == 3


def test_empty_values_and_lists_without_spaces_are_taken_as_written(load):
    text = '名😀:\r\n"b" :\r\nc: {d: , e: ~}\r\nf: [4,96,0,100, 007]\r\n'
    assert load(text).data == {"名😀": None, "b": None, "c": {"d": None, "e": None}, "f": [4, 96, 0, 100, 7]}


def test_anchors_and_merge_keys_work(load):
    assert load("a: &t {x: 1, y: 2}\nb: {<<: *t, y: 3}\n").data["b"] == {"x": 1, "y": 3}


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        ("a: 1\nb: 2\na: 3\n", 3, "the key 'a' is given twice, first on line 1"),
        ("a:\n\tb: 2\n", 2, "a tab"),
        ("a: 1\nb：2\nc: 3\n", 2, "full-width colon"),
        ("a:\n\u00a0\u00a0b: 2\n", 2, "no-break space"),
        ("a:\u00a01\nb: 2\n", 1, "no-break space"),
        ("```yaml\na: 1\n```\n", 1, "Markdown fence"),
        ("a: {m:512}\n", 1, "space after the colon"),
        ("名: 1\r\na: {m: 1,024}\n", 2, "a number without one"),
        ("名: 1\r\na: [4,096, 8]\n", 2, "a number without one"),
        ("a: {m: 1, causal}\n", 1, "'causal' has no value"),
        pytest.param("a: 1\nb: " + "1" * 10_001, 2, "longer than 10,000", id="a long value"),
        pytest.param("? " + "a" * 10_001 + "\n: 1", 1, "longer than 10,000", id="a long key"),
        ("a:\n  - {op: copy, src: x[0]}\n", 2, "needs quotes"),
        ("a: [1, 2\nb: 3\nc: 4\n", 1, "not valid YAML"),
        ('a: "C:\\Users\\x.npy"\n', 1, "single quotes"),
        ("a: 1\n---\nb: 2\n", 2, "second document"),
        ("a: 1\nb: !!python/object/apply:os.getcwd []\n", 2, "plain data only"),
        ("a: &x [*x]\n", 1, "complete value"),
        ("名名名: 1\nb: \0\n\n", 2, "control character"),
        ("名: 1\r\na: [4,096, 8]\n".encode("utf-16"), 2, "a number without one"),
        ("a: 1\n# 行\n".encode("gbk"), 2, "not UTF-8"),
        ("- 1\n", 1, "the file is a list"),
    ],
)
def test_a_broken_file_gets_its_line_and_cause(load, content, line, cause):
    with pytest.raises(InputError, match=cause) as raised:
        load(content)
    assert raised.value.diagnostics[0].where == (f"run.yaml:{line}",)


def test_a_missing_file_gets_the_nearest_name(load, tmp_path):
    load(CLEAN)
    with pytest.raises(InputError, match=r"no such file.*Did you mean '.*run\.yaml'"):
        load_yaml(tmp_path / "run.yml")


def test_override_changes_a_copy_and_names_itself(load):
    original = load(CLEAN)
    changed = original.override("params.tile.1", 9).override("inputs.a", "a.npy")
    assert (changed.data["params"], changed.data["inputs"]) == ({"m": 1000, "tile": [1, 9]}, {"a": "a.npy"})
    assert original.data == load(CLEAN).data
    assert str(changed.where("params", "tile", 1)) == "--set params.tile.1"
    assert str(changed.where("inputs")) == "--set inputs.a"
    assert changed.where("params", "m").line == 3


def test_overriding_a_key_of_a_preset_makes_it_the_base():
    document = Document.from_dict({"hardware": "textbook"}).override("hardware.buffers.l1", 1)
    assert document.data == {"hardware": {"base": "textbook", "buffers": {"l1": 1}}}


@pytest.mark.parametrize("key", ["kernel.x", "params..m", "params.tile.2", ""])
def test_an_override_that_leads_nowhere_is_refused(load, key):
    with pytest.raises(InputError, match="--set"):
        load(CLEAN).override(key, 1)


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(20))
TOWER = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(5000))
CAPPED = """
import resource, sys
from npusim.errors import InputError
from npusim.files.documents import load_yaml
resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
for path in sys.argv[1:]:
    try:
        load_yaml(path)
    except InputError as refusal:
        print(refusal)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
def test_limits_refuse_quickly_under_a_cap_on_memory_and_time(tmp_path):
    for name, text in {"laughs": LAUGHS, "deep": "a: " + "[" * 1_000_000, "tower": TOWER}.items():
        (tmp_path / name).write_text(text)
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(2**32)
    paths = [tmp_path / name for name in ("laughs", "deep", "tower", "huge")]
    printed = subprocess.check_output([sys.executable, "-c", CAPPED, *paths], text=True).splitlines()
    assert printed == [
        "error: laughs:7: aliases expand to more than 1,000,000 values",
        "error: deep:1: lists and mappings are nested more than 32 deep",
        "error: tower:32: lists and mappings are nested more than 32 deep",
        f"error: '{paths[3]}' is larger than the limit of 128 MB",
    ]


def test_a_long_list_of_short_values_is_read():
    assert parse_value("[" + "1," * 310_000 + "]") == [1] * 310_000


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([*"ab1 \n\t:-[]{},&*!'\"#|>?%\r", ": ", "<<: ", "---", "&a ", "*a", "e9"]), max_size=14)
)
def test_any_text_is_read_or_refused_cleanly(pieces):
    try:
        json.dumps(parse_value("".join(pieces)))
    except InputError as refusal:
        assert refusal.diagnostics[0].where == ("--set",)
