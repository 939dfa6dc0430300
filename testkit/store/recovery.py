"""A run that trains, is rewound and trains on, with a crash at every point, and what each recovery must show."""

import os
import shutil
from dataclasses import dataclass
from unittest import mock

from contracts.store import files
from contracts.store.metrics import WRITERS
from inflight_rl.lineage.rewind import rewind
from testkit.store.crashes import Disk
from testkit.store.damage_search import damaged_files
from testkit.store.rehearsal import Rehearsal, examples_by_step, identity, rehearsal_config, weights_gap

LAST_STEP, REWOUND_TO = 4, 2
_SPARING = {"checkpoints": 2, "weights": 1, "batches": 1, "evals": 1}


@dataclass
class _Promises:
    scored: list  # the journal had taken these groups
    rewound: bool  # `rl rewind` had returned


class CrashTrial:
    def __init__(self, scratch, model):
        self._scratch, self._model = scratch, model
        self.calm = Rehearsal(rehearsal_config(scratch / "calm", model, max_steps=LAST_STEP)).run()
        (root := scratch / "watched").mkdir()
        watched, rewound = Rehearsal(self._config(root, max_steps=3)), False
        with Disk(root).watching(lambda: _Promises(list(watched.scored), rewound)) as self.disk:
            watched.run()
            self._first_lineage = watched.folder.lineage
            rewind(root / "run", REWOUND_TO)
            watched, rewound = Rehearsal(self._config(root, checkpoint={"interval": 1})), True
            watched.run()

    def recover(self, crash):
        """Starts the run again on what the crash left, and checks it to the end."""
        shutil.rmtree(root := self._scratch / f"crashed-{os.getpid()}", ignore_errors=True)
        crash.restore(root)
        again = Rehearsal(self._config(root))
        folder = again.folder
        before = {step: list(folder.batches.summaries(step)) for step in files.numbered(folder.batches.path)}
        rewinding = (folder.path / "rewind.json").exists()
        with mock.patch("os.fsync"):
            again.run()
        rewound = len(folder.lineages.all()) == 2
        assert rewound >= (crash.note.rewound or rewinding)
        assert again.restarts == 0
        batches = {**before, **again.batches}
        batches |= {step: list(folder.batches.summaries(step)) for step in folder.batches.steps()}
        self._check_batches(batches, rewound)
        if rewound == crash.note.rewound:
            trained = {identity(group) for groups in batches.values() for group in groups}
            pruned = {
                group.group_id for step in self.calm.batches.keys() - batches for group in self.calm.batches[step]
            }
            assert not [each for each in crash.note.scored if each not in trained and each[0] not in pruned]
        self._check_files(crash, folder, rewound and not crash.note.rewound)

    def _check_batches(self, batches, rewound):
        expected = examples_by_step(self.calm.batches)
        assert examples_by_step(batches) == {step: expected[step] for step in batches}
        for step, groups in batches.items():
            assert all(0 <= step - 1 - group.version <= 1 for group in groups)
            if rewound and step > REWOUND_TO:
                assert self._first_lineage not in {group.lineage for group in groups}

    def _check_files(self, crash, folder, undone):
        assert weights_gap(folder.weights.folder(LAST_STEP), self.calm.folder.weights.folder(LAST_STEP)) < 1e-6
        assert folder.checkpoint(LAST_STEP).exists()
        assert damaged_files(folder) == []
        for writer in WRITERS:
            steps = list(folder.metrics.read(writer)[0])
            assert len(folder.metrics.file(writer).read_bytes().splitlines()) == len(steps)
            assert writer == "eval" or steps == list(range(1, LAST_STEP + 1))
        for name, content in crash.contents.items():
            path, committed = folder.path.parent / name, name.startswith(("run/batches", "run/weights", "run/check"))
            if committed and content is not None and path.exists() and not undone:
                assert path.read_bytes() == content, f"{name} was overwritten"
        # A crash may tear the end of a file that is appended to, and must damage nothing else.
        for path in folder.quarantine.glob("*-damaged/*"):
            assert crash.point.startswith("torn")
            assert path.name in ("journal", "metrics")

    def _config(self, root, **changes):
        return rehearsal_config(root / "run", self._model, **{"max_steps": LAST_STEP, "keep": _SPARING, **changes})
