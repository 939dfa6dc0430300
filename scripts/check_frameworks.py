"""Train a tiny model on environments of every framework at once, in a real `rl train` run.

    uv run scripts/check_frameworks.py kinds       # one environment of each kind, at shares of their own
    uv run scripts/check_frameworks.py published   # environments that others wrote, installed unchanged
    uv run scripts/check_frameworks.py agents      # two SDKs, Claude Code in Podman, a game for two, a verl data set

It fails unless each environment gets its share of every step, those that should make several calls and use tools do,
and the trainer's log-probabilities match the server's. The model only knows the replies' form: rewards say nothing.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from datetime import date
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow
import pyarrow.parquet

from contracts.store.folder import RunFolder
from testkit.frameworks import coding_agents, containers, venvs
from testkit.frameworks.gym.rows import write_rows
from testkit.runs import rl, rl_lines, write_config
from testkit.tiny_model import LETTERS, build_tiny_model
from trainer.layout.paths import group_paths, in_tree_order

STEPS = 3
GROUP = 4
LARGEST_GAP = 1e-3
_CLAUDES_PROMPT = "You are a Claude agent, built on Anthropic's Claude Agent SDK.\nCWD: /app\nDate: "
_COMPUTE_SCORE = """def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": float(solution_str == ground_truth), "length": len(solution_str)}
"""
Table = dict[str, Any]
Prompt = tuple[list[Table], list[str], list[str]]  # messages, the tools' names, and replies to choose from


def user(text: str) -> list[Table]:
    return [{"role": "user", "content": text}]


def calling(name: str, **arguments: object) -> str:
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def kinds(folder: Path) -> tuple[list[Table], list[Prompt], Path]:
    gym = {"path": write_rows(folder / "rows.jsonl", *[{"start": 10, "target": 15}] * 4), "configs": ["tally.yaml"]}
    v1 = {"env": {"taskset": {"id": "letters-v1"}, "agent": {"runtime": {"type": "subprocess"}}}}
    openenv = {"app": "openenv_apps:guessing", "folder": str(venvs.HERE), "system_prompt": ""}
    envs = [
        {"name": "verifiers 0.3", "id": "testkit.frameworks.longest_reply", "weight": 2},
        {"name": "verifiers 0.4", "id": "verifiers-v1", "args": v1, "venv": venvs.VERIFIERS_V1},
        {"name": "OpenEnv", "id": "openenv", "args": openenv, "venv": venvs.OPENENV, "max_turns": 3, "weight": 3},
        {"name": "NeMo Gym, tools", "id": "nemo-gym", "args": gym, "venv": venvs.nemo_gym(), "weight": 2},
        {"name": "plain, rewriting", "id": "testkit.frameworks.rewriting"},
        {"name": "openai client, tools", "id": "testkit.frameworks.stock_agent"},
    ]
    letters, first = list(LETTERS), {"role": "assistant", "content": "a"}
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"n": 5}}}]}
    prompts: list[Prompt] = [
        *((user(text), [], letters) for text in ("a", "c", "guess", "you said b")),
        ([*user("guess"), first, *user("later")], [], letters),
        ([*user("speak"), first, *user("again")], [], ["a", "ab", "abc"]),
        *[(user("tally"), ["add"], [calling("add", n=5), calling("add", n=2)])] * 3,
        ([*user("tally"), called, {"role": "tool", "content": "15"}], ["add"], letters),
    ]
    return envs, prompts, venvs.HERE / "gym"


def published(folder: Path) -> tuple[list[Table], list[Prompt], Path]:
    gym = venvs.nemo_gym()
    shipped = next(Path(venvs.python_of(gym)).parents[1].glob("lib/*/site-packages/resources_servers"))
    envs, prompts = [], list[Prompt]()
    for name, label, replies in (
        ("example_session_state_mgmt", "tools", [calling("increment_counter", count=n) for n in (1, 2, 3)]),
        ("math_advanced_calculations", "tools", [calling("add", a=1, b=n) for n in (0, 8)]),
        ("blackjack", "a game", ["<action>hit</action>", "<action>stand</action>"]),
    ):
        rows = shipped / name / "data" / "example.jsonl"
        args = {"path": str(rows), "configs": [f"resources_servers/{name}/configs/{name}.yaml"]}
        envs.append({"name": f"{name}, {label}", "id": "nemo-gym", "args": args, "venv": gym, "max_turns": 3})
        for line in rows.read_text().splitlines():
            request = json.loads(line)["responses_create_params"]
            prompts.append((request["input"], [tool["name"] for tool in request.get("tools", [])], replies))
    scaffold = [Path(venvs.python_of(venvs.OPENENV)).with_name("openenv"), "init", "echo"]
    subprocess.run(scaffold, cwd=folder, check=True, capture_output=True)
    echo = {"app": "echo.server.app:app"}
    stardata = {"install": ["staros-stardata[env]==0.1.1", "verifiers==0.3.1"]}
    envs += [
        {"name": "openenv init, turns", "id": "openenv", "args": echo, "venv": venvs.OPENENV, "max_turns": 2},
        {"name": "stardata constraint_gym", "id": "stardata.envs.constraint_gym", "venv": stardata},
    ]
    return envs, prompts, folder


def agents(folder: Path) -> tuple[list[Table], list[Prompt], Path]:
    from textarena_games import demonstrations

    os.environ |= containers.prepare(folder)
    containers.write_task(folder / "task", "touch", "[ -e done ] && r=1 || r=0; echo $r > /logs/verifier/reward.txt")
    claude = {"type": "bind", "source": str(coding_agents.installed("claude").resolve()), "target": "/bin/claude"}
    agent = {
        "name": "claude-code",
        "env": {"CLAUDE_CODE_SIMPLE": "1"},
    }  # its short prompt, which a tiny model can learn
    harbor = {"path": "task", "agent": agent, "sandbox": {"type": "podman", "mounts": [claude]}}
    rows = [{"prompt": user("guess"), "reward_model": {"ground_truth": letter}} for letter in LETTERS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "train.parquet")
    (folder / "reward.py").write_text(_COMPUTE_SCORE)
    sdks = {"id": "testkit.frameworks.sdk_agents", "max_turns": 3}
    envs = [
        {"name": "Anthropic's SDK, tools", "args": {"sdk": "anthropic"}, "weight": 2, **sdks},
        {"name": "openai-agents, tools", "args": {"sdk": "openai-agents"}, **sdks},
        {
            "name": "Claude Code on Harbor, tools",
            "id": "harbor",
            "args": harbor,
            "venv": venvs.harbor(),
            "max_turns": 3,
        },
        {"name": "tic-tac-toe, turns", "id": "textarena", "args": {"game": "TicTacToe-v0-train"}, "weight": 2},
        {"name": "verl", "id": "verl", "args": {"path": "train.parquet", "compute_score": "reward.py"}, "weight": 3},
    ]

    def tool_use(opening: list[Table], tools: list[str], calls: list[str], result: str) -> list[Prompt]:
        function = json.loads(calls[0].removeprefix("<tool_call>").removesuffix("</tool_call>"))
        turns = [{"role": "assistant", "tool_calls": [{"function": function}]}, {"role": "tool", "content": result}]
        return [*[(opening, tools, calls)] * 3, ([*opening, *turns], tools, list(LETTERS))]

    system = [{"role": "system", "content": f"{_CLAUDES_PROMPT}{date.today()}"}]
    commands = [calling("Bash", command=f"touch {name}") for name in ("done", "x")]
    boards = [row["messages"][:1] for row in demonstrations("TicTacToe-v0-train", count=1)][:2]
    prompts = [
        *tool_use(user("tally"), ["add"], [calling("add", n=5), calling("add", n=2)], "15"),
        *tool_use([*system, *user("touch")], ["Bash", "Edit", "Read"], commands, "(Bash completed with no output)"),
        *((board, [], list("012345678")) for board in boards),
        (user("guess"), [], list(LETTERS)),
    ]
    return envs, prompts, folder


def train(envs: list[Table], prompts: list[Prompt], folder: Path, cwd: Path, max_staleness: int) -> Path:
    def lesson(rng: Any) -> tuple[list[Table], list[Table], str]:
        messages, tools, replies = rng.choice(prompts)
        return messages, [{"type": "function", "function": {"name": name}} for name in tools], rng.choice(replies)

    model = build_tiny_model(folder / "model", lesson=lesson, lesson_steps=160)
    orchestrator = {"env": envs, "rollouts_per_example": GROUP, "sampling": {"max_tokens": 80}}
    orchestrator["max_staleness"] = max_staleness
    orchestrator["batch_size"] = GROUP * sum(env.get("weight", 1) for env in envs)
    settings = {"model": {"max_seq_len": 2048}, "trainer": {"lr": 1e-4}, "orchestrator": orchestrator}
    rl("train", write_config(folder, model, max_steps=STEPS, **settings), cwd=cwd, timeout=1800)
    return folder / "run"


def report(envs: list[Table], run: Path) -> list[str]:
    """Print the figures, and return what is wrong with them."""
    steps, rollouts, faults = rl_lines("metrics", run), rl_lines("rollouts", run, "--tokens"), []
    for env in envs:
        name, own = env["name"], [rollout for rollout in rollouts if rollout["env"] == env["name"]]
        several = sum(len(rollout["calls"]) > 1 for rollout in own)
        tools = sum(any(message["role"] == "tool" for message in rollout["messages"]) for rollout in own)
        rewritten = sum(_is_rewritten(rollout["calls"]) for rollout in own)
        print(
            f"{name:36} {len(own):3} rollouts: {several:3} of several calls, {tools:3} with tools, "
            f"{rewritten:3} whose prompts don't extend each other; reward {fmean(each['reward'] for each in own):.2f}; "
            f"trees save {_saved_by_trees(run, name):.0%} of the tokens"
        )
        episodes = {(each["step"], each["group_id"], each["episode"]) for each in own}
        if list(Counter(step for step, *_ in episodes).values()) != [GROUP * env.get("weight", 1)] * STEPS:
            faults.append(f"{name} did not get its share")
        wanted = {"turns": several, "tools": tools, "rewriting": rewritten}
        faults += [f"{name} showed no {what}" for what, seen in wanted.items() if name.endswith(what) and not seen]
    gap = max(step["logprob_gap_max"] for step in steps if step["logprob_gap_max"] is not None)
    norms = ", ".join(f"{step['grad_norm']:.2g}" for step in steps)
    failures = sum(step["failures"] for step in steps)
    print(f"largest log-probability gap {gap:.1e}; gradient norms {norms}; {failures} failures")
    return faults + ["the log-probabilities differ"] * (not gap < LARGEST_GAP)


def _saved_by_trees(run: Path, env: str) -> float:
    """Against a pass for each call."""
    batches, in_trees, apart = RunFolder(run).batches, 0, 0
    for encoded in (each for step in batches.steps() for each in batches.read_step(step) if each.group.env == env):
        paths = in_tree_order(group_paths(encoded.group, encoded.decode_body()))
        in_trees += sum(len(path) - shared for path, shared in paths)
        apart += sum(each.prompt_tokens + each.completion_tokens - each.calls for each in encoded.group.rollouts)
    return 1 - in_trees / apart


def _is_rewritten(calls: list[Table]) -> bool:
    return any(b["prompt_ids"][: len(a["prompt_ids"])] != a["prompt_ids"] for a, b in pairwise(calls))


def main() -> int:
    checks = {"kinds": kinds, "published": published, "agents": agents}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("which", choices=list(checks))
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="work in this new folder, and leave it")
    parser.add_argument("--max_staleness", type=int, default=0, help="above 0, only fresh calls are compared")
    arguments = parser.parse_args()
    os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "GRADIO_ANALYTICS_ENABLED": "False"}
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (arguments.keep or Path(scratch, "work")).absolute()).mkdir(parents=True)
        envs, prompts, cwd = checks[arguments.which](folder)
        faults = report(envs, train(envs, prompts, folder, cwd, arguments.max_staleness))
    print("\n".join(faults) or "passed")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
