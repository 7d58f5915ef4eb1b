"""The command line, as a user meets it."""

import json
import re
import signal
import subprocess
import sys

import jsonschema
import numpy as np
import pytest

import npusim
from npusim.cli import main
from npusim.cli.copy import examples, headline
from npusim.cli.dispatch import COMMANDS
from npusim.files.documents import load_yaml
from npusim.files.reading import CONFIGS
from npusim.files.writing import write_yaml
from npusim.hardware import load_hardware, preset_names
from npusim.kernels import KERNELS
from npusim.runner import load_plan

NPUSIM = [sys.executable, "-m", "npusim"]
RUN = "hardware: textbook\nkernel: elementwise\nparams: {op: add, size: 1000}\n"
KERNEL = """import os, sys, time
import npusim as npu

@npu.kernel
def mine(core):
    {}

@mine.tensors
def _():
    return dict(x=npu.Input(1, "fp32"))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NPUSIM_DEBUG", raising=False)
    (tmp_path / "run.yaml").write_text(RUN)
    return tmp_path


@pytest.fixture
def cli(capfd):
    return lambda *words: (main(words), *capfd.readouterr())


@pytest.fixture
def kernel(folder):
    def write(body):
        (folder / "mine.py").write_text(KERNEL.format(body))
        (folder / "mine.yaml").write_text("kernel: mine.py:mine\ncores: 1\n")
        return "mine.yaml"

    return write


def test_run_prints_the_summary_or_the_same_result_as_json(cli):
    result = npusim.run("run.yaml")
    assert cli("run", "run.yaml") == (0, f"{result}\n", "")
    status, out, _ = cli("run", "run.yaml", "--json")
    assert (status, json.loads(out)) == (0, result.to_dict())


def test_set_reaches_parameters_and_hardware_and_the_last_wins(cli):
    sets = ["--set", "params.size=5", "--set", "params.size=2e3", "--set=hardware.clock_mhz=500"]
    answer = json.loads(cli("run", "run.yaml", "--json", "--timing-only", *sets)[1])
    assert (answer["params"]["size"], answer["time_us"], answer["check"]) == (2000, answer["cycles"] / 500, None)


def test_more_cores_than_tiles_leaves_the_spare_ones_idle(cli):
    one, many = (
        json.loads(cli("run", "run.yaml", "--json", "--set=params.size=8", f"--set=cores={n}")[1]) for n in (1, 32)
    )
    assert (many["cycles"], many["check"]["passed"]) == (one["cycles"], True)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["rum", "run.yaml"], 2, "unknown command 'rum'. Did you mean 'run'?"),
        (["run.yaml"], 2, "npusim run run.yaml"),
        (["run"], 2, "required: FILE"),
        (["run", "run.yaml", "--timing"], 2, "Did you mean '--timing-only'?"),
        (["run", "runs.yaml"], 2, "Did you mean 'run.yaml'?"),
        (["run", "RUN.yaml"], 2, "Did you mean 'run.yaml'?"),
        (["run", "mine.py:add"], 2, "is not a run file"),
        (["run", "run.yaml", "--set", "steps=[]"], 2, "steps is an empty list"),
        (["run", "run.yaml", "--set", "params.size=4,096"], 2, "without commas, as 4096"),
        (["compare", "run.yaml", "--set-b", "seed"], 2, "--set-b takes KEY=VALUE"),
        (["run", "."], 2, "cannot read '.'"),
        (["run", "run.yaml", "--set", "params.size"], 2, "--set takes KEY=VALUE"),
        (["run", "run.yaml", "--set", "params.sise=4"], 2, "Did you mean 'size'?"),
        (["run", "run.yaml", "--set", "hardware.memory.hbm_gbps=0"], 2, "must be at least 0.001"),
        (["run", "run.yaml", "--set", "limits.instructions=2"], 2, "the limit is 2"),
        (["run", "run.yaml", "--set", "limits.memory=1MB"], 2, "the limit is 1 MB"),
        (["run", "run.yaml", "--set", "limits.memory=much"], 2, "not a size"),
        (["run", "run.yaml", "--save", "run.yaml"], 2, "cannot write"),
        (["run", "run.yaml", "--set", "params.size=1e7", "--set", "params.tile=1e6"], 1, "UB overflows"),
        (["list", "kernel"], 2, "Did you mean 'kernels'?"),
    ],
)
def test_a_failure_is_a_message_or_one_json_object(cli, words, status, message):
    plain_status, _, err = cli(*words)
    json_status, out, _ = cli(*words, "--json")
    assert (plain_status, json_status) == (status, status)
    assert message in err and "Traceback" not in err
    assert message in json.loads(out)["diagnostics"][0]["message"]


def test_whatever_a_kernel_prints_stays_out_of_the_json(kernel):
    file = kernel("print('a'); os.write(1, b'b\\n'); sys.__stdout__.write('c\\n'); core.barrier()")
    done = subprocess.run([*NPUSIM, "run", file, "--json"], capture_output=True, text=True)
    assert (done.returncode, json.loads(done.stdout)["instructions"]) == (0, 1)
    assert sorted(done.stderr.split()) == ["a", "b", "c"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_ends_quietly(kernel):
    file = kernel("print('started', flush=True); time.sleep(30)")
    with subprocess.Popen(
        [*NPUSIM, "run", file, "--json"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job would ignore it
    ) as process:
        process.stderr.readline()
        process.send_signal(signal.SIGINT)
        out, err = process.communicate()
    assert (process.returncode, err, json.loads(out)["cycles"]) == (130, b"", None)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX pipes")
def test_a_reader_that_goes_away_ends_it_quietly():
    with subprocess.Popen([*NPUSIM, "dump", "run.yaml"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.parametrize("words", [["run", "--json"], ["run"], ["dump"], ["dump", "--out", "good.yaml"]], ids=" ".join)
def test_a_full_disk_is_a_message_and_leaves_the_good_file(folder, words):
    import resource

    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    (folder / "good.yaml").write_text("good")
    with open("printed", "w") as printed:
        command = [sys.executable, "-B", "-m", "npusim", *words, "run.yaml"]
        done = subprocess.run(command, stdout=printed, stderr=subprocess.PIPE, text=True, preexec_fn=fill)
    assert done.returncode == 2 and re.fullmatch(r"error: .*file too large\n", done.stderr, re.IGNORECASE)
    assert (folder / "good.yaml").read_text() == "good" and not list(folder.glob(".*"))


@pytest.mark.parametrize("target", ["mine.yaml", "mine.py"])
@pytest.mark.parametrize("command", ["explain --html", "explain --graph", "dump --out", "tune --out", "sweep --out"])
def test_no_output_replaces_a_file_that_the_run_reads(cli, kernel, folder, command, target):
    file, (name, option) = kernel("pass"), command.split()
    before = (folder / target).read_text()
    status, _, err = cli(name, file, option, target, *["--over=seed=1"] * (name == "sweep"))
    assert (status, (folder / target).read_text()) == (2, before) and "a file that the run reads" in err


def test_dump_writes_what_it_would_print(cli, folder):
    assert cli("dump", "run.yaml", "--out", "new/dump.yaml") == (0, "", "")
    assert (folder / "new/dump.yaml").read_text() == cli("dump", "run.yaml")[1]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(cli, command):
    status, out, _ = cli(command, "--help")
    assert (status, out.split()[:3]) == (0, ["usage:", "npusim", command])


def test_version_and_overview(cli):
    assert cli("--version") == (0, f"npusim {npusim.__version__}\n", "")
    assert all(f"\n  {command} " in cli()[1] for command in COMMANDS)


def test_list_shows_every_preset_kernel_and_example(cli):
    text, answer = cli("list")[1], json.loads(cli("list", "--json")[1])
    assert {key: list(names) for key, names in answer.items()} == {
        "presets": preset_names(),
        "kernels": list(KERNELS),
        "examples": list(examples()),
    }
    assert all(f"\n  {name} " in text for names in answer.values() for name in names)
    assert "l2_bypass" in cli("list", "Elementwise")[1]
    assert [name for name, path in examples().items() if not headline(path)] == []


@pytest.mark.parametrize("name", examples())
def test_a_copied_example_has_all_that_it_needs(cli, name):
    status, out, _ = cli("copy", name, "我的 copy")
    copied = out.splitlines()[0].removeprefix("wrote ")
    assert (status, load_plan(copied).file) == (0, load_plan(examples()[name]).file)


def test_a_copied_preset_is_the_same_chip_under_its_own_name(cli):
    assert cli("copy", "Ascend910B2", "mine.yaml")[0] == 0
    assert load_hardware("mine.yaml") == load_hardware().model_copy(update={"name": "mine", "measured": False})


def test_copy_never_overwrites(cli, folder):
    assert cli("copy", "quantize")[0] == cli("copy", "quantize")[0] == 0
    (folder / "quantize.yaml").write_text("my edits")
    assert cli("copy", "quantize")[0] == 2
    assert (folder / "quantize.yaml").read_text() == "my edits"


@pytest.mark.parametrize(
    ("kind", "files", "wrong"),
    [
        ("hardware", CONFIGS.glob("*.yaml"), [{"buffers": {"l3": 1}}, {"clock": 1}]),
        ("run", examples().values(), [{"hardware": {"clock": 1}}, {"kernel": "transpose", "params": {"shap": [1]}}]),
    ],
)
def test_schemas_accept_the_bundled_files_and_refuse_misspellings(cli, kind, files, wrong):
    schema = json.loads(cli("schema", kind)[1])
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    assert [(path.name, fault.message) for path in files for fault in validator.iter_errors(load_yaml(path).data)] == []
    assert not any(map(validator.is_valid, wrong))


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("run matmul", "matmul"),
        ("explain programs/faults/race.yaml", "faults/race"),
        ("compare run.yaml softmax.yaml", "softmax"),
        ("list textbook", "textbook"),
        ("list faults/race", "faults/race"),
    ],
)
def test_a_bundled_file_that_is_not_here_is_pointed_to(cli, words, name):
    status, _, err = cli(*words.split())
    assert status == 2 and f"'npusim copy {name}'" in err


@pytest.mark.parametrize(
    ("expect", "bind", "valid"),
    [("y.npy", "x", True), ({"file": "y.npy"}, {"tensor": "x"}, True), (1, "x", False), ("y.npy", {}, False)],
)
def test_the_schema_has_the_short_and_the_long_forms(cli, expect, bind, valid):
    validator = jsonschema.Draft202012Validator(json.loads(cli("schema", "run")[1]))
    assert validator.is_valid({"steps": [{"kernel": "softmax", "bind": {"x": bind}}], "expect": {"y": expect}}) == valid


@pytest.mark.parametrize("out", ["fitted.yaml", "mine.yaml", "settings.py", "golden.npy"])
def test_no_output_replaces_what_a_run_reads_through_another_file(cli, kernel, folder, out):
    (folder / "settings.py").write_text("import numpy\nGOLDEN = numpy.load('golden.npy')\n")
    np.save("golden.npy", [1.0])
    write_yaml(folder / "fitted.yaml", {"base": "textbook"}, "calibrate.")
    (folder / "chip.yaml").write_text("base: fitted.yaml\n")
    file, before = kernel("import settings"), (folder / out).read_bytes()
    status, _, err = cli("dump", file, "--set", "hardware=chip.yaml", "--out", out)
    assert (status, (folder / out).read_bytes()) == (2, before) and "a file that the run reads" in err


@pytest.mark.parametrize(
    ("command", "file"),
    [
        ("sweep run.yaml --over params.size=64,128 --out results.csv", "results.png"),
        ("tune run.yaml", "run.tuned.yaml"),
        ("validate m.csv", "validate.png"),
        ("calibrate m.csv --fit launch.cycles --out mine.yaml", "mine.yaml"),
        ("dump run.yaml --out mine.yaml", "mine.yaml"),
        ("explain run.yaml --graph mine.yaml", "mine.yaml"),
    ],
)
def test_no_command_starts_if_it_would_replace_the_users_work(cli, folder, command, file):
    (folder / "m.csv").write_text("kernel,params,time_us\nelementwise,{size: 64},9\n")
    (folder / file).write_text("{base: ascend910b2, buffers: {ub: 256KB}}")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    status, out, err = cli(*command.split())
    assert (status, out) == (2, "") and file in err and "so it stays" in err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
