"""docs/tour.ipynb. Its cells hold their own results to limits."""

import json
import os
import re
from pathlib import Path

import pytest

import dragonrt

TOUR = Path(__file__).parent.parent / "docs" / "tour.ipynb"
CELLS = json.loads(TOUR.read_text(encoding="utf-8"))["cells"]
CODE = [cell for cell in CELLS if cell["cell_type"] == "code"]


def test_stored_outputs_come_from_one_whole_run_on_a_gpu():
    if not any(cell["outputs"] for cell in CODE):
        pytest.skip("the tour has not been run since it was changed")
    assert [cell["execution_count"] for cell in CODE] == list(range(1, len(CODE) + 1))
    outputs = {cell["id"]: cell["outputs"] for cell in CODE}
    kinds = {x["output_type"] for each in outputs.values() for x in each}
    assert "error" not in kinds
    assert "Left out" not in json.dumps(outputs)
    assert "on NVIDIA" in "".join(outputs["bench"][-1]["data"]["text/markdown"])
    assert "image/png" in outputs["plot"][-1]["data"]


def test_only_public_names_are_used():
    code = "\n".join("".join(cell["source"]) for cell in CODE)
    assert set(re.findall(r"\bdragonrt\.(\w+)", code)) <= set(dragonrt.__all__)


def test_links():
    pages = "".join("".join(cell["source"]) for cell in CELLS if cell not in CODE)
    targets = re.findall(r"\]\(([^)#]+)[^)]*\)", pages)
    assert [target for target in targets if not (TOUR.parent / target).exists()] == []


def test_in_jupyter_without_a_gpu(needs_nvrtc, tmp_path):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    notebook = nbformat.read(TOUR, as_version=4)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "IPYTHONDIR": str(tmp_path)}
    nbclient.NotebookClient(notebook, timeout=120).execute(env=environment)

    outputs = {cell.id: cell.outputs for cell in notebook.cells if cell.cell_type == "code"}
    printed = {name: "".join(x.get("text", "") for x in each) for name, each in outputs.items()}
    assert [name for name in printed if "Left out" in printed[name]] == ["setup", "graph", "launch"]
    assert "| compute_" in outputs["setup"][-1].data["text/markdown"]
    assert "on the CPU" in outputs["bench"][-1].data["text/markdown"]
    assert sum("image/png" in x.get("data", {}) for x in outputs["plot"]) == 1


@pytest.mark.gpu
def test_on_the_gpu(capsys):
    """As plain Python, so that the GPU's machine needs no Jupyter."""
    names = {}
    for cell in CODE:
        exec(compile("".join(cell["source"]), f"cell {cell['id']}", "exec"), names)
    assert "Left out" not in capsys.readouterr().out
    assert names["report"].device["kind"] == "cuda"
