from pathlib import Path

import nbformat
from nbclient import NotebookClient

import endlens as el

NOTEBOOK = Path(__file__).parent.parent / "docs" / "tutorial.ipynb"


def test_the_tutorial_goes_from_a_csv_to_a_figure(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):  # no profile or kernel of the user's
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    gap = el.load_result(tmp_path / "gap.json")
    assert gap.notes == [] and gap.agreement.value > 0.9
    assert gap.recoverable_layer < gap.readable_layer and gap.decided_layer is not None
    assert (tmp_path / "gap.pdf").read_bytes().startswith(b"%PDF")
    assert "plotly" in nbformat.writes(notebook)
