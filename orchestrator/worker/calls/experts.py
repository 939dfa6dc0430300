"""Reads the experts that a server routed a call's tokens to. They come as a NumPy file, and a worker has no NumPy."""

import base64
import re

from contracts.records import RoutedExperts
from inflight_common.errors import ConfigError
from orchestrator.worker.calls.routing import CallError

_HEADER = re.compile(
    rb"\x93NUMPY.{4}\{'descr': '[<|][ui]([124])', 'fortran_order': False, 'shape': \((\d+), (\d+), (\d+)\), \} *\n",
    re.DOTALL,
)


def read_experts(encoded: str | None, input_tokens: int) -> RoutedExperts:
    if encoded is None:
        raise ConfigError(
            "trainer.router_replay is set, and the server does not say which experts it chose. "
            "Start it with the same config, or vLLM with --enable-return-routed-experts."
        )
    content = base64.b64decode(encoded)
    if header := _HEADER.match(content):
        width, rows, layers, each = map(int, header.groups())
        experts = RoutedExperts(layers=layers, per_token=each, width=width, ids=content[header.end() :])
        if rows == input_tokens and len(experts.ids) == rows * experts.row_bytes > 0:
            return experts
    raise CallError(f"the server's routed_experts are no table with a row for each of the {input_tokens} tokens read")
