"""The suite against real vLLM."""

from tests.inference.conformance.suite import *  # noqa: F403

BACKEND = "vllm"
