"""Keeps the values that are known to be secret out of whatever is written down.

Known are the variables that we read, those that an environment's settings refer to as `${NAME}`, and credentials in
URLs. `resolve` puts a variable's value in where it is used, and `redact` takes it out again. What a config spells out
under a name such as `password` may be task data, so it is hidden in configs and logs but not in transcripts.
Workers import this, so it needs no library.
"""

import json
import os
import re
from collections.abc import Iterator
from typing import Any

from inflight_common.errors import ConfigError
from inflight_common.text import Key, map_strings

REFERENCE = re.compile(r"\$(\$?)\{([A-Z_][A-Z0-9_]*)\}")  # $${NAME} stands for the text ${NAME}
MOVED_PREFIX = "INFLIGHT_SECRET_"  # of the variables that hold what a config spelled out
SHORTEST_HIDDEN = 6  # a shorter value, such as "none", would be found in innocent text
KEY_VARIABLES = (  # that we, or the libraries that we call, read
    *("INFLIGHT_API_KEY", "INFLIGHT_GUARD_KEY", "VLLM_API_KEY", "OPENAI_API_KEY", "PRIME_API_KEY", "WANDB_API_KEY"),
    *("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"),
)
_MORE_VARIABLES = "INFLIGHT_HIDDEN_VARIABLES"  # lists those that a config names, so that child processes know them
_HIDDEN = "[secret]"

_COMMON_WORD = re.compile(r"[^\W\d_]{,11}|[-.\d]{,11}")  # or number: a task or a model may say it by chance
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_URL = re.compile(r"://\S+")
_URL_LOGIN = re.compile(r"://(?:[^\s/:@]*+:(?!\d+[?#])([^\s/]+)|([^\s/:@]{16,}+))@")  # a password, or a token as user
_URL_PARAMETER = re.compile(r"""[?&]([\w-]++)=([^\s"'&,;)}]++)""")
_CREDENTIAL_NAME = re.compile(
    r"(^|_)(api_?keys?|(access|secret|private|auth|license|subscription)_key|pass(word|wd|phrase)|authorization|cookie"
    r"|(api|access|auth|bearer|refresh|session|hf|hub)_token|(api|client)_secret)$"
)
_DATA_NAME = re.compile(r"(^|_)(answer|question|prompt|input|output|label|sort|cache|eos|bos|pad|stop)_(key|token)$")

_remembered: set[str] = set()


def remember(secret: str) -> str:
    """Hide this value from now on, in this process."""
    _remembered.add(secret)
    return secret


def hide_variable(name: str) -> None:
    """Hide this variable's value from now on, in this process and in those that it starts."""
    os.environ[_MORE_VARIABLES] = " ".join(sorted({name, *os.environ.get(_MORE_VARIABLES, "").split()}))


def is_credential(name: str, value: str) -> bool:
    """Whether a key, flag or variable is named like a credential. `max_tokens` and `answer_key` are not."""
    words = re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name[-100:])).lower()
    if _CREDENTIAL_NAME.search(words):
        return bool(value)
    # These names also stand before a special token or the name of a column.
    if _DATA_NAME.search(words) or not re.fullmatch(r"[\w+=-][\w.:+/=!@#%^*~-]*", value, re.ASCII):
        return False
    if (last := words.rpartition("_")[2]) == "key":
        return len(value) >= 16 and not re.fullmatch(r"[a-z]+(_[a-z]+)+", value)
    return last in ("token", "secret", "auth", "credential", "credentials") and len(value) >= 8


def url_credentials(text: str) -> Iterator[tuple[int, int]]:
    """Where the URLs in a text hold credentials, from last to first, so that each can be replaced in its turn."""
    for url in reversed(list(_URL.finditer(text))):
        login = _URL_LOGIN.search(text, *url.span())
        parameters = _URL_PARAMETER.finditer(text, login.end() if login else url.start(), url.end())
        spans = [login.span(login.lastindex or 0)] if login else []
        spans += [each.span(2) for each in parameters if is_credential(*each.groups())]
        yield from (span for span in reversed(spans) if not text.startswith(("$", _HIDDEN), span[0]))


def redact(text: str) -> str:
    """For logs and errors: `${NAME}` in place of a secret variable's value, and `[secret]` for any other secret."""
    for secret, shown in _secrets(in_transcripts=False):
        text = text.replace(secret, shown)
    for start, end in list(url_credentials(text)):
        text = text[:start] + _HIDDEN + text[end:]
    return text


def redact_transcript(text: str) -> str:
    """For what a task or a model says, where a key or a login may be made up: only the run's own secrets go."""
    for secret, shown in _secrets(in_transcripts=True):
        text = text.replace(secret, shown)
    return text


def redact_json(documents: list[bytes]) -> list[bytes]:
    """`redact_transcript` on the strings of JSON documents. Those without a secret are not parsed."""

    def encoded(text: str) -> bytes:
        return json.dumps(text, ensure_ascii=False).encode(errors="replace")

    secrets = [encoded(secret)[1:-1] for secret, _ in _secrets(in_transcripts=True)]
    return [
        _JSON_STRING.sub(lambda string: encoded(redact_transcript(json.loads(string[0]))), document)
        if any(secret in document for secret in secrets)
        else document
        for document in documents
    ]


def resolve(value: Any, key: str = "args") -> Any:
    """The value with each `${NAME}`, at any depth, replaced by that environment variable. `key` names it in errors."""

    def resolved(text: str, inner: Key) -> str:
        whole_key = ".".join([key, *(part for part in inner if isinstance(part, str))])
        text = REFERENCE.sub(lambda reference: _look_up(reference, whole_key), text)
        for start, end in url_credentials(text):
            # The password "postgres" is hidden where it follows its user's name, and not in a lesson on databases.
            is_common = _COMMON_WORD.fullmatch(text, start, end)
            remember(text[text.rfind("://", 0, start) + 3 if is_common else start : end])
        return text

    return map_strings(value, resolved)


def without_references(value: Any) -> Any:
    """For comparing configs: which variable holds a value makes no difference to a run."""
    return map_strings(value, lambda text, _: REFERENCE.sub(lambda found: found[0] if found[1] else "${}", text))


def _secrets(in_transcripts: bool) -> list[tuple[str, str]]:
    """Each value to hide, and what is shown for it. The longest is first, since one may hold another."""
    remembered = _remembered.copy()  # another thread may add to it
    shown = dict.fromkeys(remembered, _HIDDEN)
    moved = [] if in_transcripts else [name for name in os.environ if name.startswith(MOVED_PREFIX)]
    for name in [*moved, *KEY_VARIABLES, *os.environ.get(_MORE_VARIABLES, "").split()]:
        value = os.environ.get(name, "")
        if value in remembered or not (in_transcripts and _COMMON_WORD.fullmatch(value)):
            shown[value] = f"${{{name}}}"
    return sorted((pair for pair in shown.items() if len(pair[0]) >= SHORTEST_HIDDEN), key=lambda pair: -len(pair[0]))


def _look_up(reference: re.Match[str], key: str) -> str:
    escaped, name = reference.groups()
    if escaped:
        return reference[0][1:]
    moved = name.startswith(MOVED_PREFIX)
    if name not in os.environ:
        other = "give the key again in the config" if moved else f"write ${reference[0]} if that text is meant"
        raise ConfigError(f"{key} needs the environment variable {name}, which is not set. Export it, or {other}.")
    value = os.environ[name]
    # A variable that is given as a password is no common word, even if it reads like one.
    return remember(value) if not moved and is_credential(key.rpartition(".")[2], value) else value
