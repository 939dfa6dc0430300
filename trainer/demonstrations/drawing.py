"""Which rows are held out, and which come next. Rows are tokenised as they are drawn, so a short run reads few."""

from functools import lru_cache
from itertools import islice

import msgspec
import numpy as np
from loguru import logger

from contracts.config import Config
from contracts.limits import MIB
from contracts.records import Body, Call, EncodedGroup, Group, Rollout, link_calls, pack_ids
from inflight_common.errors import ConfigError
from inflight_common.runtime.doing import doing
from inflight_common.text import counted
from trainer.demonstrations.conversation import BadRowError, read_conversation
from trainer.demonstrations.sources import Rows
from trainer.demonstrations.turns import TurnEncoder
from trainer.layout.paths import Array

ENV = "demonstrations"  # in place of an environment's name

_CHECKED_AT_START = 1000
_NAMED_IN_TERMINAL = 20
_MOST_HELD_OUT = 256


class Position(msgspec.Struct):
    """Stored with each batch."""

    rows: int  # that the source had
    drawn: int = 0  # over all epochs, the skipped ones too


class Drawing:
    def __init__(self, rows: Rows, encoder: TurnEncoder, config: Config, lineage: str) -> None:
        assert config.sft
        self.rows, self._encoder, self._config, self._lineage = rows, encoder, config, lineage
        self.skipped: dict[int, str] = {}  # by index, the cause
        self._order = lru_cache(1)(self._shuffled)
        for index in range(checked := min(len(rows), _CHECKED_AT_START)):
            doing("checking the demonstrations", index, checked)
            self._group(index)
        if len(self.skipped) == checked:
            raise self._nothing_usable()
        wanted = config.sft.held_out
        if wanted is None:
            wanted = min(max(len(rows) // 20, len(rows) >= 8), _MOST_HELD_OUT)
        # Whatever the run's seed, so that runs can be compared.
        order = np.random.RandomState(0).permutation(len(rows))
        usable = ((place, group) for place, index in enumerate(order.tolist(), 1) if (group := self._group(index)))
        chosen = list(islice(usable, wanted))
        self.held_out = [group for _, group in chosen]
        self.trained = np.sort(order[chosen[-1][0] if chosen else 0 :])
        if not len(self.trained):
            raise ConfigError(
                f"sft.held_out leaves none of the {len(rows)} rows of {rows.source} to train on. Lower it."
            )

    def draw(self, position: Position, count: int) -> tuple[list[EncodedGroup], Position]:
        groups: list[EncodedGroup] = []
        drawn = last_usable = position.drawn
        while len(groups) < count:
            epoch, place = divmod(drawn, len(self.trained))
            if group := self._group(int(self._order(epoch)[place]), group_id=-drawn - 1):
                groups.append(group)
                last_usable = drawn
            elif drawn - last_usable > 2 * len(self.trained):
                raise self._nothing_usable()
            drawn += 1
        return groups, Position(len(self.rows), drawn)

    def _shuffled(self, epoch: int) -> Array:
        return np.random.RandomState([self._config.seed % 2**32, epoch]).permutation(self.trained)

    def _group(self, index: int, group_id: int = 0) -> EncodedGroup | None:
        """None for a row that is skipped. Drawn rows count down from -1, since the scheduler's groups count up."""
        if index in self.skipped:
            return None
        try:
            if len(data := self.rows[index]) > (most_mib := self._config.limits.row_mib) * MIB:
                raise BadRowError(f"it is too long: over {most_mib:g} MiB, which is limits.row_mib")
            conversation = read_conversation(data)
            turns = self._encoder.encode(conversation)
        except BadRowError as error:
            self._skip(index, str(error))
            return None
        calls = link_calls([_call(prompt, reply) for prompt, reply in turns])
        rollout = Rollout(
            reward=0.0,
            start_version=0,
            end_version=0,
            calls=len(calls),
            prompt_tokens=sum(len(prompt) for prompt, _ in turns),
            completion_tokens=sum(len(reply) for _, reply in turns),
        )
        group = Group(
            group_id=group_id,
            env=ENV,
            example_id=self.rows.number(index),
            lineage=self._lineage,
            version=0,
            rollouts=[rollout],
            demonstration=True,
        )
        messages = [
            {k: v for k, v in each.items() if v is not None} for each in msgspec.to_builtins(conversation.messages)
        ]
        return EncodedGroup(
            group, msgspec.msgpack.encode(Body(calls=calls, transcripts=[msgspec.json.encode(messages)]))
        )

    def _skip(self, index: int, cause: str) -> None:
        self.skipped[index] = cause
        level = "WARNING" if len(self.skipped) <= _NAMED_IN_TERMINAL else "DEBUG"
        logger.log(level, "{} is skipped: {}.", self.rows.place(index), cause.rstrip("."))
        if len(self.skipped) == _NAMED_IN_TERMINAL + 1:
            logger.warning(
                "more rows are skipped. logs/trainer.log names each, and skipped_rows in the metrics counts them."
            )

    def _nothing_usable(self) -> ConfigError:
        if not self.skipped:
            return ConfigError(f"{self.rows.source} has no rows. Give it some demonstrations.")
        index, cause = next(iter(self.skipped.items()))
        return ConfigError(
            f"nothing in {self.rows.source} can be trained on, after {counted(len(self.skipped), 'row')}. "
            f"{self.rows.place(index)}: {cause.rstrip('.')}."
        )


def _call(prompt: list[int], reply: list[int]) -> Call:
    completion = pack_ids(reply)
    return Call(
        rollout=0,
        prompt_tail=pack_ids(prompt),
        completion_ids=completion,
        logprobs=bytes(len(completion)),
        temperature=1.0,
        version=0,
        end_version=0,
    )
