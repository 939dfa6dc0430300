import json
import os
import re
from unittest import mock

import pytest

from contracts.config import load_config
from inflight_common.errors import ConfigError
from inflight_common.secrets import MOVED_PREFIX, redact, redact_json, redact_transcript, resolve, without_references

pytestmark = pytest.mark.quick

KEY = "pl4nted" * 4
BASE = {"output_dir": "run", "model": {"name": "m"}, "orchestrator": {"env": [{"id": "a"}]}}


@pytest.fixture(autouse=True)
def own_variables():
    kept = {name: value for name, value in os.environ.items() if not name.startswith(MOVED_PREFIX)}
    with mock.patch.dict(os.environ, kept, clear=True), mock.patch("inflight_common.secrets._remembered", set()):
        yield


def with_args(args):
    return load_config([BASE, {"orchestrator.env.0.args": args}])


@pytest.mark.parametrize(
    "text",
    [
        f"Incorrect API key provided: sk-{KEY}.",
        f"hf_{KEY}",
        f"postgres://me:{KEY}@db/x",
        f"https://me:p@{KEY}@host/x",
        f"git+https://{KEY}@host/x.git",
        f"GET /v1?limit=3&api_key={KEY}&x=1",
        f"{{'Authorization': 'Bearer {KEY}'}}",
        f'{{"x-api-key":"{KEY}"}}',
        f"agent --hf-token {KEY} --fast",
        f"export JUDGE_KEY='{KEY}'",
        f"Client(accessToken={KEY})",
    ],
)
def test_a_secret_is_known_by_its_shape_or_place(text):
    assert KEY not in redact(text)
    assert redact(redact(text)) == redact(text)


@pytest.mark.parametrize(
    "text",
    [
        "max_tokens=1000000000 answer_key=ground_truth_solution eos_token=<|endoftext|> api_key_env=OPENAI_API_KEY",
        "ssh://git@host/x.git http://localhost:8000/v1 me@example.com http://h:80?to=me@example.com",
        '{"kept_secret": 0.8333333333333334} Client(api_key=os.environ["K"], password=os.getenv("P"))',
        "export HF_TOKEN=$(cat token) TOKENIZERS_PARALLELISM=false",
        "runs/task-with-a-rather-long-name, Basic arithmetic, Bearer instruments, Basic step-by-step sums",
    ],
)
def test_other_text_stays(text):
    assert redact(text) == text


def test_a_secret_variables_value_is_shown_as_its_name():
    os.environ.update(SEARCH_API_KEY=KEY, DATA_FOLDER="/data/sets", OPENAI_API_KEY="none")
    assert redact(f"401 for {KEY} in /data/sets: none") == "401 for ${SEARCH_API_KEY} in /data/sets: none"


def test_a_transcript_loses_only_the_runs_own_secrets():
    os.environ["DB_PASSWORD"] = f'{KEY}"'
    [document] = redact_json([json.dumps([f'no login with {KEY}"', "password=made-up-one"]).encode()])
    assert json.loads(document) == ["no login with ${DB_PASSWORD}", "password=made-up-one"]


def test_task_data_that_looks_like_a_secret_stays_in_transcripts_and_known_secrets_go():
    os.environ["VAULT"] = "referred-to-by-name"
    game = {"password": "open-sesame-twice", "system_prompt": f"Never say sk-{KEY}game"}
    keys = {"passphrase": "${VAULT}", "url": "https://me:inside-the-url@host", "api_key": "spelled-out-key"}
    args = with_args({**game, **keys}).orchestrator.env[0].args
    assert redact_transcript("spelled-out-key") == "${INFLIGHT_SECRET_API_KEY}"
    assert game.items() <= resolve(args).items()
    said = f"open-sesame-twice sk-{KEY}game referred-to-by-name inside-the-url"
    assert redact_transcript(said) == f"open-sesame-twice sk-{KEY}game [secret] [secret]"
    assert json.loads(redact_json([json.dumps(said).encode()])[0]) == redact_transcript(said)
    assert "sesame" not in redact(said) + json.dumps(args)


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
    with pytest.raises(ConfigError, match=re.escape("args.a needs the environment variable SECOND, which is not set")):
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
        {"seed": f"sk-{KEY}"},
    ],
)
def test_a_secret_elsewhere_is_refused_and_not_repeated(layer):
    os.environ["HF_TOKEN"] = f"{KEY}!"
    with pytest.raises(ConfigError, match=r"(?i)export|integer") as raised:
        load_config([BASE, layer])
    assert KEY not in str(raised.value)
