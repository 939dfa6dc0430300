import math
import random

import pytest

from contracts.config import Config, load_config
from contracts.config.reading.command_line import command_line_layers
from contracts.config.weight import WeightSchedule
from inflight_common.errors import ConfigError
from testkit.messages import names
from testkit.scheduling.audit import weight_at
from testkit.scheduling.bench import lane
from testkit.watched import config_without_a_model

pytestmark = pytest.mark.quick


def load(path, *weights):
    envs = [{"id": f"env{number}", "weight": weight} for number, weight in enumerate(weights)]
    return load_config(config_without_a_model(path, orchestrator={"env": envs}))


def test_a_schedule_is_saved_as_it_was_given(tmp_path):
    config = load(tmp_path, [[1, 3.0], [101, 1]], 0)
    assert [config.orchestrator.env[0].schedule.at(step) for step in (0, 1, 26, 101, 999)] == [3, 3, 2.5, 1, 1]
    assert [env["weight"] for env in config.as_written()["orchestrator"]["env"]] == [[[1, 3], [101, 1]], 0]
    assert Config.model_validate(config.as_written()) == config


def test_where_a_schedule_rises_and_ends_is_where_a_search_finds_it():
    rng = random.Random(0)
    for _ in range(300):
        points = [(step, rng.choice([0, 0, 1, 2.5])) for step in sorted(rng.sample(range(9), rng.randint(1, 5)))]
        schedule, weights = WeightSchedule(points), [weight_at(lane(weight=points), step) for step in range(11)]
        for step in range(1, 11):
            rises = next((later for later in range(step, 11) if weights[later]), math.inf)
            assert (schedule.at(step), schedule.first_positive(step)) == (pytest.approx(weights[step]), rises)


@pytest.mark.parametrize(
    ("weight", "words"),
    [
        (-1, ["0, or from"]),
        (math.nan, ["finite"]),
        ("2", ["without quotes"]),
        (True, ["number"]),
        ([], ["pairs"]),
        ([1, 3.0], ["pairs"]),
        ([[1, 3.0, 5]], ["pairs"]),
        ([[0.5, 1]], ["whole number"]),
        ([[1, -1]], ["0, or from"]),
        ([[5, 1], [5, 2]], ["step 5 follows step 5"]),
    ],
)
def test_a_bad_weight_is_named_once_with_its_line(tmp_path, weight, words):
    with pytest.raises(ConfigError) as caught:
        load(tmp_path, 1, weight)
    [line] = str(caught.value).splitlines()
    assert names(line, "config.toml:", "orchestrator.env.1.weight", *words)


@pytest.mark.parametrize(("weights", "step"), [([0], 1), ([[[1, 1], [7, 0]], [[7, 0], [8, 1]]], 7)])
def test_a_step_with_no_environment_is_refused(tmp_path, weights, step):
    with pytest.raises(ConfigError, match=f"weight of 0 at step {step}\\."):
        load(tmp_path, *weights)


@pytest.mark.parametrize(("word", "weight"), [("2", 2), ("[[1, 3], [9, 0.5]]", [[1, 3], [9, 0.5]])])
def test_a_flag_gives_a_number_or_a_schedule(word, weight):
    assert command_line_layers(["--orchestrator.env.0.weight", word])[0].value == weight
