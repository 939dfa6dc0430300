"""Hypothesis strategies for requests that are almost right, and for ones that are nothing like it."""

import json

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

SCALARS = [None, True, False, -1, 0, 1, 3, 10**6, 2**70, 0.5, 1e-30, 1e300, "", "a", "auto", "\0", "\ud800", "é\n"]
KEYS = ["1", "-1", "role", "content", "type", "text", "function", "name", "self", "weights_path", "include_usage"]
_SCALAR = st.sampled_from(SCALARS)
VALUES = _SCALAR | st.recursive(
    _SCALAR,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=4,
)
_SPLICES = [b"", b'"', b"\\", b"[", b"}", b",", b"\xff", b"\0", b"NaN", b"1e999", b"9" * 5000, b"[" * 100_000]


def examples(count):
    return settings(max_examples=count, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


def _places(value):
    """Each list or object within, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])


@st.composite
def _altered(draw, valid, names):
    body = json.loads(json.dumps(valid))
    for _ in range(draw(st.integers(1, 2))):
        holder, key = draw(st.sampled_from([*_places(body), *((body, name) for name in names or ["model"])]))
        holder[key] = draw(VALUES | st.sampled_from([nested(50), nested(300)]))
        if draw(st.integers(0, 5)) == 0:
            del holder[key]
    return json.dumps(body).encode()


@st.composite
def _corrupted(draw, valid):
    data = json.dumps(valid).encode()
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.sampled_from(_SPLICES)) + data[draw(st.integers(start, len(data))) :]


def bodies(valid, names=()):
    """`valid` with a value changed, dropped or added under one of `names`, with bytes spliced in, or any bytes."""
    altered = _altered(valid, names)
    kinds = [altered, altered, altered, altered, _corrupted(valid), st.binary(max_size=20)]
    return st.sampled_from(kinds).flatmap(lambda kind: kind)


def assert_clear(response, statuses):
    assert response.status_code in statuses, response.text
    assert response.is_success or len(response.json()["error"]["message"]) > 10
