import json
from itertools import product
from math import inf
from pathlib import Path

import numpy as np
import pytest
import yaml

import npusim
from npusim.cli import main
from npusim.errors import ProgramError
from npusim.explore.surrogate import Surrogate
from npusim.explore.trials import Journal, Trial, run_trial
from npusim.files.documents import Document
from tests.support.tunable import SOURCE, write_run

PROGRAMS = Path(__file__).parents[2] / "programs"


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tune(capsys, *words, status=0):
    assert main(["tune", *map(str, words), "--json"]) == status
    return json.loads(capsys.readouterr().out)


def fastest_by_brute_force(path):
    found = []
    for tile, stages in product([256, 1024, 4096, 16384, 131072], [1, 2, 3]):
        try:
            overrides = {"params.tile": tile, "params.stages": stages}
            found.append(npusim.run(path, timing_only=True, overrides=overrides).cycles)
        except ProgramError:
            continue
    return min(found)


def test_the_winner_is_the_fastest_and_its_file_runs_from_another_folder(tmp_path, capsys):
    path = write_run(tmp_path / "核 kernels", extra="inputs: {x: x.npy}\n")
    np.save(path.parent / "x.npy", np.arange(32768, dtype=np.float32))
    answer = tune(capsys, path, "--out", "out/best.yaml")
    assert answer["best"]["cycles"] == fastest_by_brute_force(path) < answer["baseline"]["cycles"]
    assert answer["best"]["verified"] and answer["refused"] == 3  # a tile of 512 KB fits no UB
    result = npusim.run("out/best.yaml")
    assert result.cycles == answer["best"]["cycles"] and result.tensors["y"][5] == 10
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["best.yaml"]


def test_a_faster_but_wrong_setting_is_rejected(tmp_path, capsys):
    answer = tune(capsys, write_run(tmp_path, "size: 32768"))
    assert answer["best"]["params"]["skip"] is False
    assert answer["best"]["cycles"] == fastest_by_brute_force(tmp_path / "double.yaml")
    assert {(each["status"], each["params"]["skip"]) for each in answer["rejected"]} == {("mismatch", True)}


def test_without_a_reference_the_winner_must_agree_with_the_run_as_given(tmp_path, capsys):
    path = write_run(tmp_path, "size: 8192, stages: 2")
    (tmp_path / "double.py").write_text(SOURCE.replace("@double.reference", ""))
    answer = tune(capsys, path)
    assert answer["best"]["params"]["skip"] is False and "run as given" in answer["rejected"][0]["message"]
    assert (answer["best"]["verified"], answer["best"]["checked"]["unchecked"]) == (False, ["y"])
    assert main(["tune", "double.tuned.yaml"]) == 0 and "No reference checks y." in capsys.readouterr().out


def test_warnings_and_skipped_checks_are_told(capsys):
    assert main(["tune", str(PROGRAMS / "faults/race_in_pipe.yaml"), "--out", "best.yaml"]) == 0
    text = capsys.readouterr().out
    assert "warning: " in text and "no race" not in text
    assert main(["tune", str(PROGRAMS / "faults/race.yaml"), "--out", "best.yaml", "--timing-only"]) == 0
    assert "Values and hazards were not checked." in capsys.readouterr().out
    assert tune(capsys, PROGRAMS / "faults/race.yaml", status=1)["diagnostics"][0]["kind"] == "race"


def test_the_default_output_replaces_only_what_tune_wrote(tmp_path, capsys):
    path, out = write_run(tmp_path, "size: 512, note: '1e3'"), tmp_path / "double.tuned.yaml"
    for _ in range(2):
        tune(capsys, path, "--budget", 1)
    assert npusim.run(out).params["note"] == "1e3"
    assert "kernel: /" not in out.read_text()
    for text in (out.read_text() + "seed: 3\n", "kernel: mine\n"):
        out.write_text(text)
        tune(capsys, path, status=2)
        assert out.read_text() == text


def test_a_kernel_that_is_always_wrong_writes_no_file(tmp_path, capsys):
    answer = tune(capsys, write_run(tmp_path, "size: 4096, skip: true, stages: 2"), status=1)
    assert answer["diagnostics"][0]["kind"] == "mismatch"
    assert not list(tmp_path.glob("*.tuned*"))


@pytest.mark.parametrize("budget", [1, 2, 7])
def test_the_budget_holds_and_set_parameters_stay(budget, tmp_path, capsys):
    answer = tune(capsys, write_run(tmp_path), "--budget", budget, "--set", "params.stages=3")
    assert 1 <= answer["simulations"] <= budget
    assert answer["best"]["params"]["stages"] == 3 and answer["best"]["cycles"] <= answer["baseline"]["cycles"]


def test_defaults_that_do_not_fit_are_no_obstacle(tmp_path, capsys):
    answer = tune(capsys, write_run(tmp_path, "size: 32768, skip: false, tile: 65536"))
    assert answer["best"]["params"]["stages"] == 1
    (tmp_path / "double.py").write_text((tmp_path / "double.py").read_text().replace("stages=1", "stages=2"))
    answer = tune(capsys, "double.yaml")
    assert answer["baseline"]["status"] == "capacity" and answer["best"]["params"]["stages"] == 1


def test_the_summary(tmp_path, capsys):
    assert main(["tune", str(write_run(tmp_path))]) == 0
    text = capsys.readouterr().out
    assert "Of 15 candidates" in text and "(was 1)" in text and "not been compared with measurements" in text
    assert text.endswith("Its values are right, with no race. Wrote double.tuned.yaml.\n")
    assert main(["tune", "double.tuned.yaml"]) == 0
    text = capsys.readouterr().out
    assert text.startswith("Nothing to search") and "`tunable`" in text and not list(tmp_path.glob("*.tuned.tuned.*"))


def test_each_step_of_a_chain_is_tuned(tmp_path, capsys):
    alone = fastest_by_brute_force(write_run(tmp_path))
    step = {"kernel": "double.py:double", "cores": 1, "params": {"size": 32768, "skip": False}}
    steps = [{**step, "bind": {"y": "middle"}}, {**step, "bind": {"x": "middle"}}]
    (tmp_path / "chain.yaml").write_text(yaml.safe_dump({"hardware": "textbook", "steps": steps}))
    answer = tune(capsys, "chain.yaml")
    assert answer["best"]["cycles"] == 2 * alone == npusim.run("chain.tuned.yaml").cycles


def test_bad_input_is_named_and_the_run_file_is_never_replaced(tmp_path, capsys):
    path = write_run(tmp_path)
    assert "Did you mean 'size'" in tune(capsys, path, "--set", "params.sise=4", status=2)["diagnostics"][0]["message"]
    assert "a file that the run reads" in tune(capsys, path, "--out", path, status=2)["diagnostics"][0]["message"]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["double.py", "double.yaml"]


def test_an_interrupted_search_resumes_to_the_same_answer(tmp_path, capsys, monkeypatch):
    path = write_run(tmp_path)
    expected = tune(capsys, path, "--budget", 8)
    real, rounds = Journal.run, iter([True, True, False])

    def interrupted(journal, trials):
        if not next(rounds):
            raise KeyboardInterrupt
        return real(journal, trials)

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "run", interrupted)
        tune(capsys, path, "--budget", 8, status=130)
    assert main(["tune", str(path), "--budget", "8", "--json"]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out) == expected and "Resumed: 5 finished points" in output.err


def test_matmul_gives_the_same_winner_with_any_number_of_workers(tmp_path, capsys):
    (tmp_path / "mm.yaml").write_text(
        "kernel: matmul\ncores: 4\nparams: {m: 72, n: 48, k: 300, swizzle: [1, 0], preload: true}\n"
    )
    one, three = (tune(capsys, "mm.yaml", "--budget", 12, "--workers", workers) for workers in (1, 3))
    assert one == three and one["best"]["verified"]
    assert npusim.run({"kernel": "matmul", "cores": 4, "params": one["best"]["params"]}).cycles == one["best"]["cycles"]


def test_the_bound_by_hand_and_pruning_by_it(tmp_path):
    document = npusim.runner.load_plan(write_run(tmp_path)).document
    assert (
        run_trial(Trial(document, cutoff=inf)).bound == 32768 * 4 / 64
    )  # the input through one path of 64 bytes a cycle
    assert run_trial(Trial(document, cutoff=2047)).status == "pruned"
    assert run_trial(Trial(document, cutoff=2048)).ok


@pytest.mark.parametrize("chip", ["ascend910", "ascend910b2", "ascend950pr", "textbook"])
def test_no_run_beats_its_bound(chip):
    rng = np.random.default_rng(1)
    for l2 in ("cold", "warm"):
        base = {"hardware": chip, "kernel": "matmul", "l2": l2, "cores": int(rng.integers(1, 9))}
        sizes = dict(zip("mnk", rng.integers(1, 300, 3).tolist(), strict=True))
        sizes |= {"swizzle": [1, 0], "preload": True, "shuffle_k": False, "l1_stages": 2}
        candidates = list(npusim.runner.load_plan({**base, "params": sizes}).steps[0].job.candidates())
        points = [
            run_trial(Trial(Document({**base, "params": sizes | each}), cutoff=inf))
            for each in rng.choice(candidates, 4)
        ]
        assert any(point.ok for point in points)
        assert all(0 < point.bound <= point.cycles for point in points if point.ok)


@pytest.mark.parametrize("seed", range(3))
def test_the_surrogate_finds_the_bottom_of_a_shuffled_space_with_holes(seed):
    rng = np.random.default_rng(seed)
    sides, orders = [16 * 2**power for power in range(8)], ["row", "column", "zigzag"]
    space = [
        {"tile": [m, n], "stages": stages, "order": order, "idle": idle}
        for m, n, stages, order, idle in product(sides, sides, [1, 2, 3, 4], orders, [0, 1, 2])
    ]
    rng.shuffle(space)

    def cycles(tile, stages, order, idle):
        if tile[0] * tile[1] * stages > 2**18:
            return None
        return 1000 + 60 * np.abs(np.log2(np.divide(tile, [64, 256]))).sum() + 300 / stages + 50 * (order != "zigzag")

    surrogate, known = Surrogate(space), {}
    while len(known) < 60:
        known |= {pick: cycles(**space[pick]) for pick in surrogate.propose(known, 6)}
    assert min(filter(None, known.values())) == 1075  # 3 of the 2,304 points
