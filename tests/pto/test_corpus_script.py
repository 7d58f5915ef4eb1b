import subprocess
import sys
from pathlib import Path

from npusim.files.reading import PROGRAMS

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "pto_corpus.py"


def test_a_folder_is_sorted_by_how_far_each_file_gets(tmp_path):
    text = (PROGRAMS / "pto" / "softmax.pto").read_text()
    variants = {
        "clean": text,
        "cut": text.rstrip()[:-1],
        "unknown": text.replace("pto.texp", "pto.tsine"),
        "stale": text.replace("pto.texp ins(%shares", "pto.texp ins(%scores2").replace(
            "%spare =", "%scores2 = pto.alloc_tile : !rows %spare ="
        ),
        "other_chip": text.replace("a2a3", "a5"),
    }
    for name, variant in variants.items():
        (tmp_path / f"{name}.pto").write_text(variant)
    report = subprocess.run([sys.executable, SCRIPT, tmp_path], capture_output=True, text=True, check=True).stdout
    counts = {line.split()[0]: int(line.split()[1]) for line in report.splitlines()[:4]}
    assert counts == {"files": 4, "parse": 3, "run": 2, "clean": 1}
    assert "unknown or unsupported op 'pto.tsine'\n      unknown.pto" in report
