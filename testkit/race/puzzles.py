"""The reasoning recipe's questions, and one judge of every arm that races on them."""

from statistics import fmean

import torch

JUDGED_EVERY = 20  # steps


def puzzles_of(env):
    from reasoning_gym_tasks.puzzles import draw_puzzles  # it needs an extra, which other studies don't

    return list(draw_puzzles(env["args"]["tasks"], 0, env["args"]["train"], env["args"]["held_out"], False))


def prompt_of(puzzle):
    return [{"role": "user", "content": puzzle.entry["question"]}]


class PuzzleJudge:
    """The mean over the tasks of the held-out reward at temperature 1, always with the same random numbers."""

    def __init__(self, tasks, tokenizer, max_tokens):
        self._tasks = [[puzzle for puzzle in puzzles if puzzle.held_out] * 2 for puzzles in tasks]
        self._tokenizer, self._max_tokens = tokenizer, max_tokens

    def __call__(self, model):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return fmean(self._reward(model, puzzles) for puzzles in self._tasks)

    def _reward(self, model, puzzles):
        tokenizer, prompts = self._tokenizer, list(map(prompt_of, puzzles))
        inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
        sampling = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0, "use_cache": True}
        ids = model.generate(**inputs, **sampling, max_new_tokens=self._max_tokens)[:, inputs["input_ids"].shape[1] :]
        replies = tokenizer.batch_decode(ids, skip_special_tokens=True)
        return fmean(puzzle.score(reply) for puzzle, reply in zip(puzzles, replies, strict=True))
