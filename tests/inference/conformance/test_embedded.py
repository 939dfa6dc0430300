"""The suite against the embedded server."""

from tests.inference.conformance.suite import *  # noqa: F403

BACKEND = "embedded"
