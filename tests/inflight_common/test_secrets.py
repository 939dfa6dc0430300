import json
import os
from unittest import mock

import pytest
from loguru import logger

from contracts.config import load_config
from contracts.config.changes import changed_keys
from inflight_common.errors import ConfigError
from inflight_common.secrets import redact, redact_json, redact_transcript, resolve, without_references
from testkit.messages import naming

pytestmark = pytest.mark.quick

KEY = "pl4nted" * 4
BASE = {"output_dir": "run", "model": {"name": "m"}, "orchestrator": {"env": [{"id": "a"}]}}


@pytest.fixture(autouse=True)
def own_variables():
    kept = {name: value for name, value in os.environ.items() if not name.startswith("INFLIGHT_")}
    with mock.patch.dict(os.environ, kept, clear=True), mock.patch("inflight_common.secrets._remembered", set()):
        yield


def with_args(args):
    return load_config([BASE, {"orchestrator.env.0.args": args}])


@pytest.mark.parametrize(
    "text",
    [
        f"postgres://me:{KEY}@db/x",
        f"https://me:p@{KEY}@host/x",
        f"git+https://{KEY}@host/x.git",
        f"GET http://host/v1?limit=3&api_key={KEY}&x=1 and then https://me:{KEY}@host?token={KEY}",
    ],
)
def test_credentials_in_a_url_leave_logs_and_stay_in_transcripts(text):
    assert KEY not in redact(text)
    assert redact(redact(text)) == redact(text)
    assert redact_transcript(text) == text


@pytest.mark.parametrize(
    "text",
    [
        "ssh://git@host/x.git http://localhost:8000/v1?max_tokens=1000000000 http://h:80?to=me@example.com",
        f"sk-{KEY} hf_{KEY} Bearer {KEY} password={KEY}",
    ],
)
def test_nothing_is_hidden_for_how_it_looks(text):
    os.environ["UNREAD_API_KEY"] = KEY
    assert redact(text) == text


def test_the_variables_that_we_read_or_the_config_names_are_shown_by_name():
    os.environ.update(HF_TOKEN=f"{KEY}1", JUDGE=f"{KEY}2", VAULT=f"{KEY}3", OPENAI_API_KEY="none")
    with_args({"judge_key_env": "JUDGE", "anything": ["${VAULT}"]})
    for hide in (redact, redact_transcript):
        assert hide(f"{KEY}1 {KEY}2 {KEY}3 none") == "${HF_TOKEN} ${JUDGE} ${VAULT} none"


def test_a_variable_that_the_saved_config_spells_out_is_no_secret():
    os.environ["SCRATCH"] = "/scratch/of/mine"
    load_config([BASE, {"output_dir": "${SCRATCH}/run", "orchestrator.env.0.args.path": "${SCRATCH}/q.csv"}])
    assert redact("see /scratch/of/mine/run") == "see /scratch/of/mine/run"


def test_json_stays_json():
    os.environ.update(HF_TOKEN=f'{KEY}"', WANDB_API_KEY="123456789012", OPENAI_API_KEY="nightly-1")
    [document] = redact_json([json.dumps([f'no login with {KEY}"', 123456789012, "\nightly-1"]).encode()])
    assert json.loads(document) == ["no login with ${HF_TOKEN}", 123456789012, "\nightly-1"]


def test_what_a_config_spells_out_by_name_leaves_configs_and_logs_but_not_transcripts():
    game = {"password": "open-sesame-twice", "api_key": "made-up-sesame", "system_prompt": f"Never say sk-{KEY}"}
    args = with_args({**game, "url": "https://me:inside-the-url@host"}).orchestrator.env[0].args
    assert args["system_prompt"] == game["system_prompt"]
    assert game.items() <= resolve(args).items()
    said = " ".join(game.values())
    assert redact_transcript(f"{said} inside-the-url") == f"{said} [secret]"
    assert "sesame" not in redact(said) + json.dumps(args)


@pytest.mark.parametrize(
    ("key", "value", "in_logs", "in_transcripts"),
    [
        ("database", "hunter2", False, False),
        ("password", "swordfish", False, False),
        ("language", "English", False, True),
        ("size", "100000", False, True),
        ("password", "1234", True, True),
    ],
)
def test_a_short_value_is_hidden_unless_a_task_may_say_it_by_chance(key, value, in_logs, in_transcripts):
    os.environ["SHORT"], warnings = value, []
    sink = logger.add(warnings.append, level="WARNING")
    resolve(with_args({key: "${SHORT}"}).orchestrator.env[0].args)
    logger.remove(sink)
    assert (value in redact(f"say {value}"), value in redact_transcript(f"say {value}")) == (in_logs, in_transcripts)
    assert any("SHORT" in warning for warning in warnings) == in_logs


def test_a_common_word_as_a_urls_password_is_hidden_in_that_login_only():
    resolve("postgres://me:postgres@db")
    assert redact_transcript("postgres is at postgres://me:postgres@db") == "postgres is at postgres://[secret]@db"


def test_text_that_an_earlier_run_saved_as_a_reference_is_no_change():
    args = {"system_prompt": f"Never say sk-{KEY}, ${{WHO}}.", "command": ["sh", f"agent --token {KEY} --fast"]}
    saved = with_args(args).model_dump(mode="json")
    saved["orchestrator"]["env"][0]["args"] = {
        "system_prompt": "Never say ${INFLIGHT_SECRET_SYSTEM_PROMPT}, ${WHO}.",
        "command": ["sh", "agent --token ${INFLIGHT_SECRET_COMMAND} --fast"],
    }
    assert changed_keys(saved, with_args(args)) == []
    edited = with_args({**args, "system_prompt": f"Always say sk-{KEY}, ${{WHO}}."})
    assert [change.key for change in changed_keys(saved, edited)] == ["orchestrator.env.a.args.system_prompt"]


def test_secrets_in_args_are_saved_as_references_and_come_back_where_used():
    plain = {"max_tokens": "1000000000", "answer_key": "ground_truth_solution", "token": "<|end|>", "key": "id"}
    plain["text_key"] = "problem_statement"
    hidden = {
        "password": "a b${",
        "judge": {"api_key": f"{KEY}1", "headers": {"Authorization": f"Basic {KEY}=="}},
        "api_key": f"{KEY}2",
        "url": f"https://me:{KEY}3@host/v1?token={KEY}4",
        "command": ["agent", "--token", f"{KEY}5"],
    }
    config = with_args(plain | hidden)
    args = config.orchestrator.env[0].args
    assert KEY not in json.dumps(config.model_dump(mode="json")) + repr(config)
    assert plain.items() <= args.items()
    assert args["url"] == "https://me:${INFLIGHT_SECRET_URL_2}@host/v1?token=${INFLIGHT_SECRET_URL}"
    assert resolve(args) == plain | hidden
    assert load_config(config.as_written()) == config


def test_a_rotated_key_or_another_variable_is_no_change():
    saved = [without_references(with_args({"api_key": key}).as_written()) for key in ("old", "new", "${MY_KEY}")]
    assert saved[0] == saved[1] == saved[2]


def test_references_are_resolved_once_and_must_be_set():
    os.environ.update(FIRST="${SECOND}", SCRATCH="/scratch")
    assert resolve({"a": ["${FIRST} $${FIRST} ${name} $FIRST", 1]}) == {"a": ["${SECOND} ${FIRST} ${name} $FIRST", 1]}
    assert str(load_config([BASE, {"output_dir": "${SCRATCH}/r"}]).output_dir) == "/scratch/r"
    with pytest.raises(ConfigError, match=naming("args.a", "SECOND", "not set")):
        resolve({"a": "${SECOND}"})


@pytest.mark.parametrize(
    "layer",
    [
        {"inference.urls": [f"http://me:{KEY}@host/v1"]},
        {"inference.api_key_env": f"sk-{KEY}"},
        {"inference.api_key_env": f"{KEY}-{KEY}"},
        {"inference.vllm.args": ["--hf-token", KEY]},
        {"inference.vllm.args": ["--x=${HF_TOKEN}"]},
        {"cluster.slurm.setup": [f"export WANDB_API_KEY={KEY}"]},
        {"cluster.slurm.options": [f"--export=ALL,HF_TOKEN={KEY}"]},
        {"orchestrator.env.0.teacher.url": f"http://host/v1?api_key={KEY}"},
        {"inference.api_key": KEY},
        {"output_dir": "runs/${HF_TOKEN}"},
    ],
)
def test_a_secret_elsewhere_is_refused_and_not_repeated(layer):
    os.environ["HF_TOKEN"] = f"{KEY}!"
    with pytest.raises(ConfigError, match=r"(?i)export") as raised:
        load_config([BASE, layer])
    assert KEY not in str(raised.value)
