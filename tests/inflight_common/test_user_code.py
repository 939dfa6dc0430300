import pytest

from inflight_common.errors import ConfigError
from inflight_common.user_code import configured_function
from testkit.messages import names

pytestmark = pytest.mark.quick


def scaled(value, factor):
    return value * factor


def test_a_function_gets_its_settings():
    assert configured_function("rule", f"{__name__}:scaled", ["value"], {"factor": 3})(2) == 6


@pytest.mark.parametrize(("args", "culprit"), [({}, "factor"), ({"factor": 1, "ofset": 2}, "ofset")])
def test_settings_that_it_does_not_take_are_refused_before_any_call(args, culprit):
    with pytest.raises(ConfigError) as caught:
        configured_function("rule", f"{__name__}:scaled", ["value"], args)
    assert names(str(caught.value), "rule_args", culprit)
