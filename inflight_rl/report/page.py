"""Puts the runs' data, our scripts and plotly.js into one file."""

import base64
import hashlib
import os
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from string import Template

import msgspec

from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError
from inflight_common.text import printable
from inflight_rl.data.output import replacing
from inflight_rl.report.run import describe_run

_SCRIPTS = ["dom", "charts", "seeds", "overview", "curves", "timeline", "transcripts", "groups", "main"]


def write_report(runs: Sequence[Path], out: Path | None = None, *, steps: range | None = None) -> Path:
    """Write the page and return its path. `steps` narrows the groups and the timeline; curves show every step."""
    paths = list(dict.fromkeys(Path(os.path.normpath(RunFolder.open(run).path)) for run in runs))
    out = out or (runs[0] / "report.html" if len(paths) == 1 else Path("comparison.html"))
    if out.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"the report is an HTML page, and {out} is not named as one. End the name in .html.")
    described = [
        describe_run(RunFolder(path), name, steps, share=1 / len(paths))
        for path, name in zip(paths, _names(paths), strict=True)
    ]
    with replacing(out) as staged:
        staged.write_bytes(_page(described).encode())
    return out


def _names(paths: list[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart. A page gets passed around, so it holds no more."""
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [printable(Path(*path.parts[-depth:]).as_posix()) for path in paths]


def _page(runs: object) -> str:
    plotly = (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")
    ours = '"use strict";\n' + "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    return Template(_asset("page.html")).substitute(
        allowed_scripts=f"{_hash(plotly)} {_hash(ours)}",
        style=_asset("page.css"),
        # With no "<" in it, no text can end the element that holds it.
        runs=msgspec.json.encode(runs).decode().replace("<", "\\u003c"),
        plotly=plotly,
        ours=ours,
    )


def _asset(name: str) -> str:
    return (files("inflight_rl.report") / "assets" / name).read_text("utf-8")


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
