"""Whatever it is given, the loader returns a config that the run's processes read back alike, or a clear error."""

import os
from pathlib import Path
from unittest import mock

import pytest
import tomli_w
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from contracts.config import Config, load_config, migration
from contracts.config.schema import all_keys
from inflight_common.errors import ConfigError
from testkit import ROOT

GOOD = (ROOT / "configs" / "quickstart.toml").read_bytes()
BASE = {"output_dir": "run", "max_steps": 9, "model": {"name": "m"}, "orchestrator": {"env": [{"id": "a"}]}}
LONGER = int(os.environ.get("CONFIG_FUZZ_EXAMPLES", "0"))  # asks for this many fresh examples a test
fuzz = settings(
    max_examples=LONGER or 150,
    derandomize=not LONGER,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

texts = st.text(st.characters(), max_size=8) | st.sampled_from(
    ["", "None", "all", "${NOPE}", "~nobody/x", "http://[", "http://h:99999", "a:²", "C:/x", "\x1b[2J", "\ud800", "\0"]
)
keys = st.sampled_from([key.replace(".env.", ".env.0.") for key in [*all_keys(Config), *migration.PRIME_RL]])
keys |= st.lists(keys | texts | st.sampled_from(["0", "+", "7", "²", "args"]), min_size=1, max_size=3).map(".".join)
numbers = st.integers() | st.floats() | st.sampled_from([0, 1, -1, 2**63 - 1, 10**400, 1e308, 5e-324])
values = st.recursive(
    st.none() | st.booleans() | numbers | texts | st.dates() | st.binary(max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts | st.sampled_from(["id", "args", 1]), inner),
    max_leaves=5,
)
scraps = st.binary(max_size=4) | st.sampled_from(
    [word.encode() for word in ['"', "'''", '"""', "[", "]]", "{", "}", "\\", "=", "\n", "\r", "#", "“", "\ufeff", "."]]
)


@pytest.fixture(autouse=True, scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, mock.patch.dict(os.environ):
        patch.chdir(tmp_path_factory.mktemp("malformed"))
        yield


def check(sources, words=()):
    try:
        config = load_config(sources, words)
    except ConfigError as error:
        message = str(error)
    else:
        Path("saved.json").write_text(config.as_json())
        assert load_config("saved.json") == config
        return
    assert 20 < len(message) < 20_000
    assert message.replace("\n", "").isprintable()
    assert "pydantic" not in message


def check_file(data, name="c.toml"):
    Path(name).write_bytes(data)
    check(name)


@fuzz
@given(st.binary(), st.sampled_from([b"", b"\xff\xfe", b"\xef\xbb\xbf"]), st.sampled_from(["c.toml", "c.json"]))
def test_any_bytes(data, mark, name):
    check_file(mark + data, name)


@fuzz
@given(st.lists(st.tuples(st.integers(0, len(GOOD)), st.integers(0, 20), scraps), min_size=1, max_size=3))
def test_a_damaged_file(edits):
    data = GOOD
    for position, removed, added in edits:
        data = data[:position] + added + data[position + removed :]
    check_file(data)


@fuzz
@given(st.dictionaries(keys, values, min_size=1, max_size=3))
@example({"orchestrator.env.0.args": {"f": print}})
def test_any_value_under_any_key(layer):
    check([BASE, layer])


@fuzz
@given(keys, st.booleans() | st.floats() | st.integers() | st.text(max_size=5) | st.lists(st.just({"id": 1})))
def test_any_value_in_a_file(key, value):
    for part in reversed(key.encode(errors="replace").decode().split(".")):
        value = [value] if part == "0" and isinstance(value, dict) else {part: value}
    Path("top.toml").write_text(tomli_w.dumps(value if isinstance(value, dict) else {"env": value}))
    check([BASE, "top.toml"])


@fuzz
@given(st.lists(keys.map("--{}".format) | keys.map("--no-{}".format) | values.map(str) | st.just("@"), max_size=4))
def test_any_command_line(words):
    check(BASE, words)


@pytest.mark.parametrize(
    "text",
    [
        "a = " + "[" * 100_000,
        "a = " + "[" * 200 + "]" * 200,
        "a = " + "{a=" * 100_000,
        "[" + "a." * 2000 + "a]",
        "seed = " + "9" * 100_000,
        "a = " + "'''x\"\"\"\u201c" * 50_000,
        "".join(f"key{number} = 1\n" for number in range(2000)),
        "#" * 2**21,
    ],
    ids=lambda text: text[:12],
)
def test_what_is_huge_or_deep_is_refused(text):
    Path("c.toml").write_text(text)
    with pytest.raises(ConfigError, match=r"^c\.toml") as raised:
        load_config("c.toml")
    assert len(str(raised.value)) < 20_000
    check(BASE, ["--orchestrator.env.0.args.x", text])


def test_a_mapping_that_holds_itself_is_refused():
    loop = {}
    loop["again"] = loop
    with pytest.raises(ConfigError, match="nested over 32 deep"):
        load_config([BASE, {"orchestrator.env.0.args": loop}])
