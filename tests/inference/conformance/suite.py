"""Every test of the suite. Each server runs them as one file, so that it starts once however files are dealt out."""

# ruff: noqa: F403
import pytest

from tests.inference.conformance.chat import *
from tests.inference.conformance.errors import *
from tests.inference.conformance.generation import *
from tests.inference.conformance.replies import *
from tests.inference.conformance.updates import *

pytestmark = [
    pytest.mark.timeout(900),  # the first test may have to install vLLM
    pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning"),  # OpenAI retires /completions; vLLM does not
]
