"""Each trained turn as a call: the prompt that a server would build for it, and the tokens it should then sample."""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from loguru import logger
from tokenizers import Tokenizer

from contracts.config import Config
from inflight_common.chat import Message, chat_renderer, template_message
from trainer.demonstrations.conversation import BadRowError, Conversation
from trainer.saving.generation import load_generation_config

_MARK = "\ue000reply\ue000"
_OPEN_THINKING = re.compile(r"<think>\s*\Z")
_NAME_A_TEMPLATE = 'Set model.chat_template to one that does, such as "smollm2-tools" for SmolLM2'


class TurnEncoder:
    def __init__(self, tokenizer: Any, config: Config) -> None:
        assert config.sft
        self._pretrained, self._most_tokens = tokenizer, config.model.max_seq_len
        self._tokenizer = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())  # a copy, for another thread
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        own = config.sft.chat_template_kwargs
        self._template_kwargs = config.orchestrator.sampling.chat_template_kwargs if own is None else own
        ends = load_generation_config(config.model.name).eos_token_id
        self._end_ids = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
        self._most_characters = self._most_tokens * max(map(len, tokenizer.get_vocab()))
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        in_template = [token for token in special if token in f"{tokenizer.chat_template} {tokenizer.eos_token}"]
        bounds = [token for token in in_template if not re.search("(?i)think|tool", token)]  # the model writes those
        self._bounds = re.compile("|".join(map(re.escape, bounds)) or "(?!)")
        self._warned_of_reasoning = False
        self._apply_template = chat_renderer(tokenizer)

    def encode(self, conversation: Conversation) -> list[tuple[list[int], list[int]]]:
        """The prompt's ids and the reply's, for each trained turn."""
        as_text = conversation.is_text and not self._pretrained.chat_template
        messages = [template_message(each) for each in conversation.messages]
        for index in conversation.trained:  # many files end each reply by hand
            messages[index]["content"] = messages[index]["content"].removesuffix(self._pretrained.eos_token or "")
        if bound := self._bounds.search(json.dumps(messages, ensure_ascii=False)):
            raise BadRowError(f"a message spells {bound[0]}, which the model would take for the bound of a turn")
        texts = [(messages[0]["content"], messages[1]["content"])] if as_text else self._texts(conversation, messages)
        turns = []
        for prompt, reply in texts:
            prompt_ids = self._ids(prompt, add_special_tokens=as_text)
            reply_ids = self._ended(self._ids(reply))
            if not prompt_ids:
                raise BadRowError("its prompt is empty")
            if (size := len(prompt_ids) + len(reply_ids)) > self._most_tokens:
                raise self._too_long(f"{size:,} tokens")
            turns.append((prompt_ids, reply_ids))
        return turns[::-1]

    def _texts(self, conversation: Conversation, messages: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
        """The last turn first, since it is the one that is too long."""
        for index in reversed(conversation.trained):
            before, turn = messages[:index], messages[index]
            _check_turn(conversation.messages[index])
            prompt = self._render(conversation, before, add_generation_prompt=True)
            whole = self._render(conversation, [*before, turn])
            reply = (
                whole[len(prompt) :] if whole.startswith(prompt) else self._reply(conversation, before, turn, prompt)
            )
            if any(tool.function.name not in prompt for tool in conversation.tools):
                raise BadRowError(f"the chat template does not show its tools. {_NAME_A_TEMPLATE}")
            if any(call["function"]["name"] not in reply for call in turn.get("tool_calls", ())):
                raise BadRowError(f"the chat template does not show its tool calls. {_NAME_A_TEMPLATE}")
            if turn.get("reasoning", "").strip() not in reply and not self._warned_of_reasoning:
                self._warned_of_reasoning = True
                logger.warning(
                    "the chat template leaves out the demonstrations' reasoning, so it is not trained. "
                    "To train it, put it into the content, between <think> and </think>."
                )
            yield prompt, reply

    def _reply(self, conversation: Conversation, before: list[Any], turn: dict[str, Any], prompt: str) -> str:
        """For a template that opens a new turn otherwise than a finished one, as those of thinking models do."""
        _, found, closing = self._render(conversation, [*before, {**turn, "content": _MARK}]).partition(_MARK)
        content: str = turn["content"]
        if not found:
            raise BadRowError("the chat template does not show where the reply begins")
        if _OPEN_THINKING.search(prompt):
            content = f"{turn['reasoning']}\n</think>\n\n{content}" if "reasoning" in turn else content
            content = content.lstrip().removeprefix("<think>").lstrip()
            if "</think>" not in content:
                raise BadRowError("the chat template opens <think>, and the reply has no thinking to close it")
        return content + str(closing)

    def _render(self, conversation: Conversation, messages: list[Any], add_generation_prompt: bool = False) -> str:
        if not self._pretrained.chat_template:
            raise BadRowError("it is a conversation, and the model has no chat template. Set model.chat_template")
        own = conversation.template_kwargs
        try:
            return self._apply_template(
                messages,
                tools=msgspec.to_builtins(conversation.tools) or None,
                add_generation_prompt=add_generation_prompt,
                **(self._template_kwargs if own is None else own),
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRowError(f"the chat template failed on it: {error}") from None

    def _ids(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if len(text) > self._most_characters:
            raise self._too_long(f"{len(text):,} characters")
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def _ended(self, ids: list[int]) -> list[int]:
        """A server stops at the first end token. What a template puts after it belongs to the next prompt."""
        end = next((index for index, token in enumerate(ids) if token in self._end_ids), None)
        return [*ids, self._pretrained.eos_token_id] if end is None else ids[: end + 1]

    def _too_long(self, size: str) -> BadRowError:
        return BadRowError(
            f"it is too long: a turn and its prompt have {size}, and model.max_seq_len is {self._most_tokens}"
        )


def _check_turn(turn: Message) -> None:
    if not (turn.content or turn.tool_calls):
        raise BadRowError("a turn of the assistant is empty")
    for call in turn.tool_calls or ():
        try:
            if isinstance(arguments := call.function.arguments, str) and arguments:
                msgspec.json.decode(arguments, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError):  # a server would show it as a call with no arguments
            raise BadRowError(f"the arguments of its call to {call.function.name:.40} are no JSON object") from None
