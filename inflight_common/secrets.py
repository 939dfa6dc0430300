"""Keys and tokens: what counts as one, and how it stays out of whatever is written down.

A secret lives only in environment variables. A config refers to one as `${NAME}`, `resolve` puts the value in where it
is used, and `redact` takes it out of logs and errors. A transcript is task data, and loses only what is known to be
secret. Workers import this, so it needs no library.
"""

import json
import os
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from inflight_common.errors import ConfigError

REFERENCE = re.compile(r"\$(\$?)\{([A-Z_][A-Z0-9_]*)\}")  # $${NAME} stands for the text ${NAME}
MOVED_PREFIX = "INFLIGHT_SECRET_"  # of the variables that hold what a config spelled out
_HIDDEN = "[secret]"
_SHORTEST = 6  # a shorter value, such as "none", would be found in innocent text
_SHORTEST_IN_TRANSCRIPTS = 12

_SURE_NAME = re.compile(
    r"(^|_)(api_?keys?|(access|secret|private|auth|license|subscription)_key|pass(word|wd|phrase)|authorization|cookie"
    r"|(api|access|auth|bearer|refresh|session|hf|hub)_token|(api|client)_secret)$"
)
_PASSWORD_NAME = re.compile(r"pass(word|wd|phrase)$")
_LIKELY_NAME = re.compile(r"(^|_)(token|secret|auth|credentials?)$")
_DATA_NAME = re.compile(r"(^|_)(answer|question|prompt|input|output|label|sort|cache|eos|bos|pad|stop)_(key|token)$")
_SHAPE = re.compile(
    r"(?<![\w-])(?:(?:sk|nvapi|glpat|xox[abps])-[\w-]{16,}|(?:hf|gh[pousr]|gsk)_[A-Za-z0-9]{20,}"
    r"|(?:github_pat|wandb_v1)_\w{20,}|A[KS]IA[A-Z0-9]{16}\b|AIza[\w-]{35}|eyJ[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]*)"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]*(?:-----END [A-Z ]{0,20}PRIVATE KEY-----)?"
)
_IN_CONTEXT = re.compile(
    r"://[^\s/:@]*+:(?!\d+[?#])([^\s/]+)@|://([^\s/:@]{16,}+)@"
    r"|\bBearer (?=[a-zA-Z]*+[\d_-]|\w{20})([\w.~+/=-]{8,})|\bBasic (?=[a-zA-Z]*+[\d=])([\w+/=]{12,})"
)
_URL = re.compile(r"://\S+")
_NAME = re.compile(r"""(?<![\w-])(?:(--[\w-]++) ++|([\w-]++)(?:["']: ?|["']? ?= ?))["']?""")  # --a b, "a": "b", a=b
_VALUE = re.compile(r"""[^\s"'&,;)}]{7,512}""")
_CODE = re.compile(r"-?\d+\.\d+(e[-+]?\d+)?$|[a-z_]+(\.[a-z_]+)+[\[(]")  # unquoted: a figure, or os.environ[...]

_remembered: set[str] = set()


def remember(secret: str) -> str:
    """Have `redact` hide a value that no variable's name gives away."""
    _remembered.add(secret)
    return secret


def is_secret(name: str, value: str) -> bool:
    """Whether a key, flag or variable of this name holds a secret. `max_tokens` and `answer_key` don't."""
    shortest = _shortest_secret(name)
    if shortest is None or len(value) < shortest:
        return False
    if name.lower().endswith("key") and shortest > 1 and re.fullmatch(r"[a-z]+(_[a-z]+)+", value):
        return False  # the name of a column
    return shortest == 1 or re.fullmatch(r"[\w+=-][\w.:+/=!@#%^*~-]*", value, re.ASCII) is not None


def may_be_task_data(variable: str) -> bool:
    """Whether it holds what a config spelled out under a name that a game might use, as it would not `api_key`."""
    name = re.sub(r"_\d+$", "", variable.removeprefix(MOVED_PREFIX)).lower()
    is_credential = name.endswith("_token") or (_SURE_NAME.search(name) and not _PASSWORD_NAME.search(name))
    return variable.startswith(MOVED_PREFIX) and not is_credential


def find_secrets(text: str, by_name: bool = True) -> list[tuple[int, int]]:
    """Where the text holds secrets that show by their shape or by what stands before them. In order, and apart."""
    spans: list[tuple[int, int]] = []
    for start, end in sorted(_candidates(text, by_name)):
        if text.startswith(("$", _HIDDEN), start):
            continue
        if spans and start <= spans[-1][1]:
            start, end = spans[-1][0], max(end, spans.pop()[1])
        spans.append((start, end))
    return spans


def redact(text: str) -> str:
    """The text with `${NAME}` for the value of a secret variable, and `[secret]` for any other secret."""
    for secret, shown in _known(_SHORTEST, guessed=True):
        text = text.replace(secret, shown)
    return _hide_found(text, by_name=True)


def redact_transcript(text: str) -> str:
    """For what a task or a model says, where a password may be made up: nothing is hidden for how it looks."""
    for secret, shown in _known(_SHORTEST_IN_TRANSCRIPTS, guessed=False):
        text = text.replace(secret, shown)
    return text


def redact_shared(text: str) -> str:
    """For a transcript that leaves the run folder, which also loses what has a provider's shape or is in a URL."""
    return _hide_found(redact_transcript(text), by_name=False)


def redact_json(documents: list[bytes]) -> list[bytes]:
    """`redact_transcript`, for JSON."""
    for secret, shown in _known(_SHORTEST_IN_TRANSCRIPTS, guessed=False):
        escaped = json.dumps(secret, ensure_ascii=False)[1:-1].encode(errors="replace")
        documents = [document.replace(escaped, shown.encode()) for document in documents]
    return documents


def resolve(value: Any, key: str = "args") -> Any:
    """The value with each `${NAME}`, at any depth, replaced by that environment variable. `key` names it in errors."""
    if isinstance(value, dict):
        return {name: resolve(inner, f"{key}.{name}") for name, inner in value.items()}
    if isinstance(value, list):
        return [resolve(inner, key) for inner in value]
    if not isinstance(value, str):
        return value
    text = REFERENCE.sub(lambda reference: _look_up(reference, key), value)
    for url in _URL.findall(text):
        _remembered.update(url[start:end] for start, end in find_secrets(url))
    return text


def without_references(value: Any) -> Any:
    """For comparing configs: which variable holds a value makes no difference to a run."""
    if isinstance(value, dict):
        return {name: without_references(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [without_references(inner) for inner in value]
    return REFERENCE.sub(lambda found: found[0] if found[1] else "${}", value) if isinstance(value, str) else value


def _known(shortest: int, guessed: bool) -> list[tuple[str, str]]:
    """Each secret's value and what is shown for it. The longest is first, since one may hold another.

    `guessed` adds what only looks like a secret, and may be task data.
    """
    known = dict.fromkeys(_remembered.copy(), _HIDDEN)
    for name in filter(_shortest_secret, os.environ):
        if is_secret(name, value := os.environ.get(name, "")) and (guessed or not may_be_task_data(name)):
            known[value] = f"${{{name}}}"
    return sorted((pair for pair in known.items() if len(pair[0]) >= shortest), key=lambda pair: -len(pair[0]))


def _look_up(reference: re.Match[str], key: str) -> str:
    escaped, name = reference.groups()
    if escaped:
        return reference[0][1:]
    moved = name.startswith(MOVED_PREFIX)
    if name not in os.environ:
        other = "give the key again in the config" if moved else f"write ${reference[0]} if that text is meant"
        raise ConfigError(f"{key} needs the environment variable {name}, which is not set. Export it, or {other}.")
    value = os.environ[name]
    return remember(value) if not moved and is_secret(key.rpartition(".")[2], value) else value


@lru_cache(maxsize=4096)
def _shortest_secret(name: str) -> int | None:
    """The less a name says, the longer its value must be to count. None for a name that holds no secret."""
    words = re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).lower()
    if name.startswith(MOVED_PREFIX) or _SURE_NAME.search(words):
        return 1
    if _DATA_NAME.search(words):
        return None
    if _LIKELY_NAME.search(words):
        return 8
    return 16 if words.rpartition("_")[2] == "key" else None


def _hide_found(text: str, by_name: bool) -> str:
    for start, end in reversed(find_secrets(text, by_name)):
        text = text[:start] + _HIDDEN + text[end:]
    return text


def _candidates(text: str, by_name: bool) -> Iterator[tuple[int, int]]:
    yield from (found.span() for found in _SHAPE.finditer(text))
    yield from (found.span(found.lastindex or 0) for found in _IN_CONTEXT.finditer(text))
    for found in _NAME.finditer(text) if by_name else ():
        name = found[1] or found[2]
        value = _VALUE.match(text, found.end()) if _shortest_secret(name[-100:]) else None
        if value and is_secret(name, value[0]) and (found[0][-1] in "\"'" or not _CODE.match(value[0])):
            yield value.span()
