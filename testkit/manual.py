"""The manual's examples, and what they need in order to run as they are written."""

import os
import re
import shutil

from testkit import ROOT
from testkit.tiny_model import LETTERS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def newcomers_folder(folder, model):
    """Returns the variables under which the manual's model is `model`, and the hub is never asked."""
    rows = [f"{number} {letter},{letter}" for number in range(40) for letter in LETTERS]
    (folder / "questions.csv").write_text("\n".join(["question,answer", *rows]))
    for name in ("trainer", "inference"):
        (folder / f"{name}.py").write_text(f"raise SystemExit('the newcomer\\'s own {name}.py was imported')")
    cached, revision = folder / ".hub" / f"models--{MODEL.replace('/', '--')}", "0" * 40
    shutil.copytree(model, cached / "snapshots" / revision)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(revision)
    return {**os.environ, "HF_HUB_CACHE": str(cached.parent), "HF_HUB_OFFLINE": "1"}
