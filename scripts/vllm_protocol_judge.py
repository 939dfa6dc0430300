"""The half of `check_vllm_protocol` that runs in vLLM's environment. It reads our requests and flags as JSON."""

import json
import sys
from typing import Any

import vllm
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest, ChatCompletionResponseChoice
from vllm.entrypoints.openai.completion.protocol import CompletionRequest, CompletionResponseChoice
from vllm.entrypoints.serve.tokenize.protocol import TokenizeChatRequest, TokenizeCompletionRequest
from vllm.utils.argparse_utils import FlexibleArgumentParser


def check_request(path: str, body: dict[str, Any]) -> None:
    kinds = (
        (TokenizeCompletionRequest, TokenizeChatRequest)
        if path == "/tokenize"
        else (CompletionRequest, ChatCompletionRequest)
    )
    request = kinds["messages" in body].model_validate(body)
    if request.model_extra:
        sys.exit(f"{path} would ignore {', '.join(request.model_extra)}")
    if path != "/tokenize":
        sampling = request.to_sampling_params(8, {})
        asked = body["top_p"], body.get("top_k", 0), body.get("top_logprobs", sampling.logprobs)
        if (sampling.top_p, sampling.top_k, sampling.logprobs) != asked:
            sys.exit(f"{path} would sample with {sampling}")


def main() -> None:
    sent = json.load(sys.stdin)
    for request in sent["requests"]:
        check_request(**request)
    for choice in (ChatCompletionResponseChoice, CompletionResponseChoice):
        if missing := {"routed_experts", "token_ids", "weight_versions"} - choice.model_fields.keys():
            sys.exit(f"{choice.__name__} lacks {', '.join(missing)}")
    flags = make_arg_parser(FlexibleArgumentParser()).parse_args(sent["flags"])
    validate_parsed_serve_args(flags)
    AsyncEngineArgs.from_cli_args(flags)
    print(f"vLLM {vllm.__version__} takes all {len(sent['requests'])} requests, and the flags that start it.")


if __name__ == "__main__":
    main()
