import pytest
import torch
from loguru import logger

from testkit.messages import names
from tests.trainer.support import make_config
from trainer.model import resources
from trainer.world import World

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("dtype", "half_flops", "warned"), [("bfloat16", 10, True), ("bfloat16", 300, False), ("auto", 10, False)]
)
def test_a_dtype_that_the_cpu_emulates_gets_a_warning(monkeypatch, tiny_model, dtype, half_flops, warned):
    monkeypatch.setattr(resources, "peak_flops", lambda _, kind: 80 if kind == torch.float32 else half_flops)
    lines = []
    sink = logger.add(lines.append, level="WARNING")
    resources.warn_of_emulation(make_config(tiny_model, trainer={"dtype": dtype}), World())
    logger.remove(sink)
    assert any(names(line, "trainer.dtype", "bfloat16", "8 times") for line in lines) == warned
