import pytest

from inference.embedded.engine.sampling import TokenLogprobs
from inference.embedded.engine.sequence import SamplingParams, Sequence
from testkit.tiny_model import build_tokenizer

pytestmark = pytest.mark.quick

TOKENIZER = build_tokenizer()


def spell(text, **settings):
    """Feed a text token by token, and return the sequence with each text that it reported."""
    ids, reported = TOKENIZER.encode(text), []
    settings = SamplingParams(max_tokens=len(ids), stream=True, **settings)
    sequence = Sequence([70], settings, TOKENIZER.backend_tokenizer, lambda: reported.append(sequence.progress.text))
    for id in ids:
        if not sequence.finished:
            sequence.append(TokenLogprobs(id, -1.0, []), "0")
    return sequence, reported


@pytest.mark.parametrize(
    ("settings", "text", "tokens", "reason"),
    [
        ({}, "a€bcd bc", 11, None),
        ({"stop_strings": ("cd", "€b")}, "a", 5, "€b"),
        ({"stop_strings": ("bcd", "bc")}, "a€", 6, "bc"),
        ({"stop_strings": ("bcx",)}, "a€bcd bc", 11, None),
        ({"stop_strings": ("bc",), "keep_stop_text": True}, "a€bc", 6, "bc"),
        ({"stop_strings": ("bc",), "min_tokens": 6}, "a€bcd ", 10, "bc"),
        ({"stop_ids": frozenset(TOKENIZER.encode("d"))}, "a€bc", 7, TOKENIZER.encode("d")[0]),
        ({"skip_special_tokens": False}, "a€bcd bc<|pad|>", 11, None),
    ],
)
def test_where_a_text_stops_and_that_nothing_streamed_is_taken_back(settings, text, tokens, reason):
    sequence, reported = spell("a€bcd bc<|pad|>", **settings)
    assert sequence.progress == (tokens, text, "length" if reason is None else "stop")
    assert sequence.stop_reason == reason
    assert all(text.startswith(part) for part in reported)
