"""The notebooks run, show what they claim, and are committed with clean outputs."""

import os
import re
import tempfile
from pathlib import Path

import nbformat
import pytest

ROOT = Path(__file__).parents[1]
NOTEBOOKS = {file.stem: file for file in sorted(ROOT.glob("notebooks/*.ipynb"))}

# Each is evaluated after its notebook's last cell.
CLAIMS = {
    "1_quick_start": "np.abs(tuned.model.predict(gap) - truth(gap))[:, 2].mean() < 0.2",
    "2_jitted_sweep": "paths.info.converged.all() and errors.min() < 0.05",
    "3_school": "learned.converged and 1 - error / y.var() > 0.37",
    "4_jura": "error < 0.45",
    "5_bounds": "certificate.error < certificate.value < 0.4 and risk.vacuous",
    "6_vector_field": "error < 0.3 and abs(J[:, 1, 0] - J[:, 0, 1]).max() < 1e-9",
    "7_deep_kernel": "np.sqrt(np.mean((best.predict(X[test]) - F[test]) ** 2)) < 0.4",
    "8_tuning_at_scale": "tuned.converged and error < 0.7 * table.Y[test].var(0).mean() ** 0.5",
    "9_gaps_with_bands": "np.mean(errors**2) < 0.1 and held > 0.7",
    "10_gaps_in_a_raster": "model.info.converged and error < 0.8 * nearest_error",
}


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def check_outputs(notebook):
    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    for output in outputs:
        text = output.get("text") or output.get("data", {}).get("text/plain", "")
        assert output.output_type != "error"
        assert output.get("name") != "stderr", text
        assert not re.search(r"/\w+/\w+/|\r", text)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_committed_outputs_are_from_one_clean_run(name):
    notebook = nbformat.read(NOTEBOOKS[name], 4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))
    check_outputs(notebook)


@pytest.mark.slow
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_runs(name, tmp_path, request):
    from jupyter_client import AsyncKernelManager
    from nbclient import NotebookClient

    notebook = nbformat.read(NOTEBOOKS[name], 4)
    if any("datasets." in cell.source for cell in code_cells(notebook)):
        request.getfixturevalue("real_data")
    notebook.cells.append(nbformat.v4.new_code_cell(f"assert {CLAIMS[name]}"))
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    for variable in ("MPLBACKEND", "XLA_FLAGS"):  # as a user has them
        environment.pop(variable, None)
    if "OVKJAX_DATA" in environment:
        environment["OVKJAX_DATA"] = os.path.abspath(environment["OVKJAX_DATA"])
    # Sockets in a private folder open no port. Their paths must be shorter than tmp_path.
    with tempfile.TemporaryDirectory() as sockets:
        manager = AsyncKernelManager(transport="ipc", ip=f"{sockets}/kernel")
        client = NotebookClient(notebook, manager, timeout=600)
        client.execute(cwd=tmp_path, env=environment, cleanup_kc=True)
    check_outputs(notebook)
