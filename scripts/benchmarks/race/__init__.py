"""A race to a held-out reward: the task, the judge, and the systems that run it."""
