"""Refuses a teacher to whom the student's token ids mean something else."""

import anyio
from loguru import logger

from contracts.config import Config
from inflight_common.errors import ConfigError
from inflight_common.http import Connections
from inflight_common.runtime.waiting import Wait
from orchestrator.scheduling.servers.backend import ServerError
from orchestrator.scheduling.servers.fleet import Fleet
from orchestrator.scheduling.servers.vllm import VllmClient

# Words, digits, code, other scripts, and the markers of the common chat templates.
_SAMPLE = (
    "The quick brown fox, 1234567890.\n\n    def naïve(x): return x**2  # 你好, Привет 🙂 assistant"
    "<|im_start|><|im_end|><|endoftext|><|eot_id|><start_of_turn><tool_call></tool_call><think></think></s>"
)


async def check_teachers(client: Connections, config: Config, fleet: Fleet, key: str) -> None:
    for env in config.orchestrator.env:
        if env.teacher is None:
            continue
        teacher = VllmClient(client, env.teacher.url, env.teacher.key(key), config.inference)
        wait = Wait(f"the teacher at {teacher.url}", config.inference.start_timeout_s, "Start it, or correct its url.")
        while True:
            await fleet.changed.until(lambda: fleet.routes)
            student = VllmClient(client, fleet.routes[0].url, key, config.inference)
            try:
                model, theirs, ours = await teacher.model(), await teacher.ids(_SAMPLE), await student.ids(_SAMPLE)
                break
            except ServerError:
                wait.check()
                await anyio.sleep(0.2)
        if theirs != ours:
            raise ConfigError(
                f'the teacher of "{env.label}", {model.id}, has another vocabulary than {config.model.name}: they '
                "split the same text into different ids. Choose a teacher with the student's tokenizer."
            )
        if model.max_model_len is not None and model.max_model_len <= config.model.max_seq_len:
            logger.warning(
                "the teacher at {} can't grade a call that fills model.max_seq_len. Give it a context of {} or more.",
                *(teacher.url, config.model.max_seq_len + 1),
            )
