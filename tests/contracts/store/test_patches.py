"""Patches, the replica that follows them, and what pruning and damage do to a chain."""

import numpy as np
import pytest
from safetensors.numpy import load

from contracts.config.keep import KeepConfig
from contracts.store import checksums, files, patches, replica
from contracts.store.folder import RunFolder
from contracts.store.weights import MANIFEST, Manifest, Patch
from inflight_common.errors import DamagedFileError
from orchestrator.scheduling.pruning import prune

pytestmark = pytest.mark.quick

NAME = "model.safetensors"


def versions(count, size=300_001, seed=0):
    rng = np.random.default_rng(seed)
    found = {1: rng.integers(256, size=size, dtype=np.uint8)}
    for version in range(2, count + 1):
        found[version] = found[version - 1].copy()
        found[version][[0, -1, *rng.integers(size, size=200)]] += 1
    return found


def publish(run, contents, whole):
    weights = RunFolder(run).weights
    for version, content in contents.items():
        with files.staged_folder(weights.folder(version)) as staged:
            patch = None
            if version > 1:
                patch = Patch(version - 1, {NAME: checksums.of_bytes(content.data)})
                (staged / f"{NAME}.patch").write_bytes(patches.difference(contents[version - 1], content))
            if version in whole:
                (staged / NAME).write_bytes(content.data)
                (staged / "config.json").write_text("{}")
            manifest = Manifest(version=version, lineage="a", dtype="bfloat16", patch=patch, whole=version in whole)
            files.commit_record(staged / MANIFEST, manifest)
            checksums.record(staged)
    return weights


def test_a_patch_lists_the_changed_words_by_block():
    old = np.zeros(2 * 65536 + 3, np.uint16)
    new = old.copy()
    new[[7, 65535, 2 * 65536 + 2]] = [0x8000, 5, 6]  # the first is -0.0, which compares equal to 0.0
    stored = {name: each.tolist() for name, each in load(patches.difference(old.view("u1"), new.view("u1"))).items()}
    assert stored == {"counts": [2, 0, 1], "offsets": [7, 65535, 2], "values": [0x8000, 5, 6], "tail": []}
    assert patches.difference(old.view("u1"), (old + 1).view("u1")) is None


def test_a_replica_reaches_any_version_from_any_other(tmp_path, monkeypatch):
    monkeypatch.setattr(patches, "_BLOCKS_AT_ONCE", 2)
    contents = versions(7)
    weights = publish(tmp_path, contents, whole={1, 4})
    for version in (3, 3, 5, 7, 2, 6, 1, 4):
        folder = replica.rebuild(weights, version, tmp_path / "replica")
        assert (folder / NAME).read_bytes() == contents[version].tobytes()
        assert sorted(path.name for path in folder.iterdir()) == ["config.json", NAME]
        assert files.numbered(tmp_path / "replica") == [version]


def test_one_that_follows_along_reads_no_whole_copy_and_one_that_went_wrong_starts_again(tmp_path):
    contents, place = versions(6), tmp_path / "replica"
    weights = publish(tmp_path / "run", contents, whole={1, 4})
    replica.rebuild(weights, 2, place)
    (weights.folder(4) / NAME).unlink()
    assert (replica.rebuild(weights, 6, place) / NAME).read_bytes() == contents[6].tobytes()
    rewound = versions(8, seed=1)
    other = publish(tmp_path / "other", rewound, whole={1})
    assert (replica.rebuild(other, 8, place) / NAME).read_bytes() == rewound[8].tobytes()


def test_a_damaged_patch_is_never_served_and_withdraws_what_rests_on_it(tmp_path):
    weights = publish(tmp_path, versions(5), whole={1})
    path = weights.folder(3) / f"{NAME}.patch"
    path.write_bytes(path.read_bytes()[:-2] + b"??")
    with pytest.raises(DamagedFileError, match="fails its checksum"):
        replica.rebuild(weights, 5, tmp_path / "replica")
    assert (weights.newest_intact(), weights.versions()) == (2, [1, 2])


def test_pruning_keeps_what_a_kept_version_rests_on(tmp_path):
    weights = publish(tmp_path, versions(9), whole={1, 4, 7})
    prune(RunFolder(tmp_path), KeepConfig(), [1, 3, 4, 5, 6, 7, 8], ())
    assert weights.versions() == [1, 2, 7, 8, 9]
    assert "rl export" in weights.whereabouts(9)
    assert weights.whereabouts(7) == f"in {weights.folder(7)}"


def test_patches_stay_for_a_server_that_is_behind_but_no_further_back_than_two_whole_copies(tmp_path):
    weights = publish(tmp_path, versions(9), whole={1, 3, 5, 8})
    prune(RunFolder(tmp_path), KeepConfig(), range(1, 9), (), followed=2)
    assert weights.versions() == [5, 6, 7, 8, 9]
