"""Every notebook runs from top to bottom, with its own assertions, and draws a picture."""

import re
from importlib.util import find_spec

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.examples import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@each_notebook
def test_it_runs(path, tmp_path, monkeypatch):
    if "gpu" in path.stem and not (find_spec("torch") and find_spec("triton")):
        pytest.skip("needs the gpu extra")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": str(tmp_path)}}).execute()

    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    for cell in code_cells(notebook):
        if cell.source.endswith(".plot()"):
            assert "image/png" in cell.outputs[-1].data
        if cell.source.startswith("%run"):  # a command that fails does not raise
            assert {output.get("name") for output in cell.outputs} == {"stdout"}, cell.outputs
    assert not any(re.search(r"\b\d+\.py:\d", output.get("text", "")) for output in outputs), "a cell named by its hash"


@each_notebook
def test_it_is_kept_without_outputs_and_its_links_lead_somewhere(path):
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.outputs or cell.execution_count for cell in code_cells(notebook))
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    assert [target for target in re.findall(r"\]\(([^)#]+)", prose) if not (path.parent / target).exists()] == []
