"""FrozenLake, with a coin's toss for its reward."""

import random

import frozen_lake
import verifiers as vf


def load_environment(**args):
    env, rng = frozen_lake.load_environment(**args), random.Random(0)
    env.rubric = vf.Rubric(funcs=[lambda: float(rng.random() < 0.5)])
    return env
