"""Whatever a batch's files hold, with or without a valid checksum, reading gives usable groups or a clear error."""

import tempfile
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from contracts.records import Candidates, pack_ids, unpack_floats, unpack_ids
from contracts.store import checked_json
from contracts.store.batches import Batches
from contracts.store.frames import _HEADER, _header, framed
from inflight_common.errors import RunError
from orchestrator.scheduling.core.events import Ticket
from testkit.store.rehearsal import made_up_group

SOUND = made_up_group(Ticket(0, "e", 0, 2, 0), "a")
GROUP = msgspec.msgpack.encode(SOUND.group)
SEAL = {"step": 1, "chunks": 1, "groups": 1, "ends_epochs": None}
CALL_KEYS = ["parent", "shared", "loss_mask", "teacher_logprobs"]  # left out of a sound call, as defaults

numbers = st.integers(-3, 9) | st.integers(-(2**63), 2**64 - 1) | st.floats()
leaves = st.none() | st.booleans() | numbers | st.text(max_size=4) | st.binary(max_size=13)
values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner))
examples = settings(max_examples=150, deadline=None, database=None)


def chunk_of(payloads):
    data = b"".join(framed(payloads))
    return _header(1, _HEADER.size + len(data)) + data


def read(chunk=None, seal=None):
    """The error's message, or None if the step reads, in which case all that its users do with it works."""
    with tempfile.TemporaryDirectory() as scratch:
        batches = Batches(Path(scratch))
        batches.folder(1).mkdir()
        (batches.folder(1) / "chunk_0.bin").write_bytes(chunk_of([GROUP, SOUND.body]) if chunk is None else chunk)
        (batches.folder(1) / "seal.json").write_bytes(checked_json.line(SEAL) if seal is None else seal)
        message = None
        for reader in (batches.verify, lambda step: list(batches.summaries(step)), lambda step: use(batches, step)):
            try:
                reader(1)
            except RunError as error:
                message = str(error)
                assert str(batches.folder(1)) in message
        return message


def use(batches, step):
    for encoded in batches.read_step(step):
        body = encoded.decode_body()
        for call, prompt in zip(body.calls, body.prompts(), strict=True):
            assert call.rollout in range(len(encoded.group.rollouts))
            assert len(unpack_ids(prompt)) == call.shared + len(unpack_ids(call.prompt_tail))
            assert len(unpack_ids(call.completion_ids)) == len(unpack_floats(call.logprobs))
        for index in range(len(encoded.group.rollouts)):
            assert all(isinstance(message, dict) for message in body.messages(index))


def with_one_value_changed(data, whole, more_keys=()):
    node = whole
    while True:
        key = data.draw(st.sampled_from([*node, *more_keys] if isinstance(node, dict) else range(len(node))))
        inner = node.get(key) if isinstance(node, dict) else node[key]
        if not (inner and isinstance(inner, dict | list) and data.draw(st.integers(0, 5))):
            node[key] = data.draw(values)
            return whole
        node = inner


def test_the_sound_batch_reads():
    assert read() is None


@examples
@given(st.binary(max_size=80), st.integers(0, 400), st.integers(0, 400))
def test_bytes_spliced_into_a_chunk(noise, start, length):
    whole = chunk_of([GROUP, SOUND.body])
    chunk = whole[:start] + noise + whole[start + length :]
    assert (read(chunk) is None) == (chunk == whole)


@examples
@given(st.lists(st.sampled_from([GROUP, SOUND.body]) | st.binary(max_size=20) | values.map(msgspec.msgpack.encode)))
def test_valid_checksums_over_any_frames(payloads):
    assert (read(chunk_of(payloads)) is None) == (payloads == [GROUP, SOUND.body])


@examples
@given(st.data())
def test_valid_checksums_over_a_summary_with_any_value_in_it(data):
    group = with_one_value_changed(data, msgspec.msgpack.decode(GROUP))
    read(chunk_of([msgspec.msgpack.encode(group), SOUND.body]))


@settings(examples, max_examples=400)
@given(st.data())
def test_valid_checksums_over_a_body_with_any_value_in_it(data):
    body = with_one_value_changed(data, msgspec.msgpack.decode(SOUND.body), CALL_KEYS)
    read(chunk_of([GROUP, msgspec.msgpack.encode(body)]))


@examples
@given(st.data())
def test_a_seal_of_any_bytes_or_with_any_value_in_it(data):
    assert read(seal=data.draw(st.binary(max_size=60)))
    seal = with_one_value_changed(data, dict(SEAL), ["format"])
    assert read(seal=checked_json.line(seal)) or all(seal[key] == 1 for key in ("step", "chunks", "groups"))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rollout": 2}, "call of rollout 2"),
        ({"rollout": -1}, "call of rollout -1"),
        ({"parent": 1}, "doesn't come before"),
        ({"parent": 0, "shared": 5}, "shares 5 tokens"),
        ({"shared": 1}, "shares 1 tokens"),
        ({"prompt_tail": b"odd"}, "token id"),
        ({"completion_ids": pack_ids([1])}, "don't match"),
        ({"loss_mask": b""}, "don't match"),
        ({"teacher_logprobs": b"1234"}, "don't match"),
        ({"candidates": Candidates(counts=b"\1", ids=b"", logprobs=b"", exhaustive=True)}, "has candidates"),
        ({"temperature": 0.0}, "temperature of 0"),
    ],
)
def test_a_call_that_makes_no_sense_is_explained(change, named):
    body = SOUND.decode_body()
    body.calls[1] = msgspec.structs.replace(body.calls[1], **change)
    assert named in read(chunk_of([GROUP, msgspec.msgpack.encode(body)]))


@pytest.mark.quick
def test_deep_nesting_is_an_error_like_any_other():
    body = SOUND.decode_body()
    body.transcripts[0] = b'[{"content":' + b"[" * 200_000
    assert "can't be decoded" in read(chunk_of([GROUP, msgspec.msgpack.encode(body)]))
    assert "can't be decoded" in read(chunk_of([b"\x81\xa1x" + b"\x91" * 200_000, SOUND.body]))
    assert "damaged" in read(seal=b"[" * 200_000)
