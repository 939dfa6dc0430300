"""The manual's notebook, cell by cell, in a real Jupyter kernel."""

import json

import nbformat
from nbclient import NotebookClient

from inflight_rl import Run
from testkit import ROOT
from testkit.manual import blocks, newcomers_folder

AFTERWARDS = """
import asyncio, json, sys
asyncio.get_running_loop()
print(json.dumps([before.step, before.rewards, run.step, "torch" in sys.modules]))
"""


def test_a_reward_from_a_cell_trains_evaluates_and_resumes(tmp_path, echo_model):
    cells = blocks(ROOT / "docs" / "python.md", "python")
    assert len(cells[0].splitlines()) <= 15
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in [*cells, AFTERWARDS]])
    client = NotebookClient(notebook, timeout=400, resources={"metadata": {"path": str(tmp_path)}})
    client.execute(env=newcomers_folder(tmp_path, echo_model))

    printed = ["".join(out.text for out in cell.outputs if out.get("name") == "stdout") for cell in notebook.cells]
    assert "Finished after 10 steps" in printed[0]
    evaluated_step, rewards, step, imported_torch = json.loads(printed[-1])
    assert (evaluated_step, list(rewards), step, imported_torch) == (0, ["env"], 12, False)

    run = Run(tmp_path / "runs" / "notebook")
    assert [row["step"] for row in run.metrics] == list(range(13))
    assert list(run.evals) == [0, 10, 12]
    assert (run.model / "config.json").is_file()
    assert (run.path / "report.html").is_file()
    answers = [line.split(",")[1] for line in (tmp_path / "questions.csv").read_text().splitlines()[51:]]
    rollouts = list(run.rollouts())
    expected = [float(answers[row["example_id"]] in row["messages"][-1]["content"]) for row in rollouts]
    assert [row["components"]["correct"] for row in rollouts] == expected
    assert 0 < sum(expected) < len(expected)
