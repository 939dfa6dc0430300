"""What counts as the same example, and as the same code."""

import importlib
import itertools
import random
import sys

import numpy as np
import pytest
from datasets import Dataset

from inflight_rl.env import Env
from orchestrator.protocol.fingerprints import Rows, each_content, what_changed
from orchestrator.worker import fingerprinting
from orchestrator.worker.code_digest import code_digests
from orchestrator.worker.fingerprinting import fingerprint, overlap


def prints(rows, held_out=()):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fingerprinting, "code_digests", lambda *_: {})  # it would parse every test that pytest has loaded
        return fingerprint(None, "qa", rows, held_out, len(held_out), every_row=True)


def contents(rows):
    return list(each_content(prints(rows).rows.contents))


class OnDemand:
    def __init__(self, count, make):
        self.count, self.make = count, make

    def __len__(self):
        return self.count

    def __getitem__(self, position):
        return {"prompt": str(self.make(position))}


class Thing:
    def __init__(self, size):
        self.size = size


def test_a_row_is_known_whatever_its_id_the_order_of_its_keys_and_its_container():
    rows = [{"prompt": "a", "answer": 1}, {"prompt": "b", "answer": 2, "hint": "x"}]
    respelt = [{"example_id": 9, "answer": 1, "prompt": "a", "hint": None}, {"hint": "x", "prompt": "b", "answer": 2}]
    assert contents(rows) == contents(respelt) == contents(Dataset.from_list(respelt))
    assert contents(rows)[::-1] == contents(rows[::-1])


def test_rows_that_differ_anywhere_are_told_apart():
    long, edited = np.zeros(5000), np.zeros(5000)
    edited[2500] = 1

    def rows():
        values = [long, edited, Thing(1), Thing(2), {1: "a"}, {1: "b"}, {"a", "b"}, 2**70, "\ud800", object(), len]
        return [{"value": value} for value in values] + [{"example_id": 1}, {"example_id": 2}]

    kept = rows()  # so that the second objects have other addresses
    assert len(set(contents(kept))) == len(kept)
    assert contents(kept) == contents(rows())


def test_rows_made_on_demand_are_read_only_if_that_is_quick_and_repeats(monkeypatch):
    assert len(contents(OnDemand(100, abs))) == 100
    assert prints(OnDemand(100, lambda _: random.random())).rows == Rows(100)
    monkeypatch.setattr(fingerprinting.time, "monotonic", itertools.count(step=0.1).__next__)
    endless = OnDemand(10**12, abs)
    assert (prints(endless).rows.contents, overlap(endless, [{"prompt": "-1"}], 1)) == (b"", 0)
    assert what_changed(prints(endless), prints(endless)) is None
    assert what_changed(prints(endless), prints(OnDemand(10**12, hex))) == "the examples"


@pytest.mark.parametrize(
    ("file", "text", "changed"),
    [
        ("digested", '"""Docs."""\nimport digested_rewards  # a comment\n\n\ndef f():\n  import digested_late\n', []),
        ("digested", "import digested_rewards\ndef f():\n    import digested_late\n    return 1\n", ["digested"]),
        ("digested_rewards", "SCALE = 2\n", ["digested_rewards"]),
        ("digested_late", "SCALE = 2\n", ["digested_late"]),
    ],
)
def test_an_edit_to_any_of_its_modules_is_noticed_but_not_a_comment(tmp_path, monkeypatch, file, text, changed):
    (tmp_path / "digested.py").write_text("import digested_rewards\ndef f():\n    import digested_late\n")
    for name in ("digested_rewards", "digested_late"):
        (tmp_path / f"{name}.py").write_text("SCALE = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("digested")
    try:
        before = code_digests(None, "digested")
        (tmp_path / f"{file}.py").write_text(text)
        assert [name for name, digest in code_digests(None, "digested").items() if before[name] != digest] == changed
    finally:
        del sys.modules["digested"], sys.modules["digested_rewards"]


def test_an_edit_in_a_notebook_is_noticed():
    def digest(scale=1, helper="len(text)", lines=0):
        cell = f"SCALE = {scale}\ndef size(text): return {helper}\ndef reward(reply): return SCALE * size(reply)"
        exec("\n" * lines + cell, names := {"__name__": "__main__"})
        return code_digests(Env(["a"], rewards=names["reward"]), "python")["__main__"]

    assert digest() == digest(lines=3)
    assert len({digest(), digest(scale=2), digest(helper="-len(text)")}) == 3
