"""The user's files: a config, and each environment's code and rows. It edits them, and remembers each edit."""

import os
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import count

from inflight_common.host.network import free_port
from testkit.chaos.env import is_long, pool_of
from testkit.chaos.members import LINK_TIMEOUT_S
from testkit.runs import write_config

EDITS = ["shuffle", "add-rows", "remove-rows", "typo", "reward", "max_seq_len"]
GRACE_S = 30
_SHORT_CONTEXT = 64
_FAR_EPOCHS = 1000
_CODE = """from testkit.chaos.env import Marked


class load_environment(Marked):
    def bonus(self):
        return {bonus}
"""


@dataclass(frozen=True)
class Edit:
    kind: str
    step: int  # the newest that was sealed
    env: str | None = None
    rows: tuple[str, ...] = ()  # those that it lets in or takes out
    bonus: float = 0.0
    at: float = field(default_factory=time.time)


class Project:
    def __init__(self, folder, model, seed, ranks, key, rng):
        self.folder, self.config_file = folder, folder / "config.toml"
        self.edits = []
        self.rows = {}  # by environment
        self.max_steps, self.max_epochs = None, None
        self._model, self._seed, self._ranks, self._key, self._rng = model, seed, ranks, key, rng
        self._port, self.joining_port, self._numbers = free_port(), free_port(), count()
        self._max_seq_len, self._envs = _SHORT_CONTEXT, []
        self._add_env("plain", 23, 0.15, weight=2)
        self._add_env("pooled", 17, 0.4, pools={"easy_reward": 1.0, "hard_reward": 0.0})
        self.rows["plain"] += [self.rows["plain"][2], f"{next(self._numbers)} long {'x' * _SHORT_CONTEXT}"]
        self._first_rows = {name: list(rows) for name, rows in self.rows.items()}
        self.save()

    def steady_rows(self, env):
        """Those that every epoch must hold, with how often: there from the environment's start, and in no pool."""
        rows = set(self._first_rows[env])
        return Counter(
            row for row in self.rows[env] if row in rows and not is_long(row) and not (env == "pooled" and pool_of(row))
        )

    def edit(self, kind, step):
        """After a "typo", `correct` has to follow."""
        env = self._rng.choice(["plain", "pooled"])
        match kind:
            case "shuffle":
                for rows in self.rows.values():
                    self._rng.shuffle(rows)
                edit = Edit(kind, step)
            case "add-rows":
                edit = Edit(kind, step, env, tuple(f"{next(self._numbers)} {trait}" for trait in ("new", "slow")))
                for row in edit.rows:
                    self.rows[env].insert(self._rng.randint(0, len(self.rows[env])), row)
            case "remove-rows":
                single = [row for row, times in self.steady_rows(env).items() if times == 1]
                edit = Edit(kind, step, env, tuple(self._rng.sample(single, min(2, len(single) // 4))))
                self.rows[env] = [row for row in self.rows[env] if row not in edit.rows]
            case "typo":
                edit = Edit(kind, step, f"added_{len(self._envs)}")
                self._add_env(edit.env, 9, 0.15)
                self._first_rows[edit.env] = list(self.rows[edit.env])
                self._envs[-1]["args"]["slow_z"] = self._envs[-1]["args"].pop("slow_s")
            case "reward":
                edit = Edit(kind, step, "plain", bonus=(len(self.edits) + 1) / 1024)
                self._write_code("plain", edit.bonus)
            case "max_seq_len":
                freed = filter(is_long, self.rows["plain"] if self._max_seq_len == _SHORT_CONTEXT else [])
                edit = Edit(kind, step, "plain", tuple(freed))
                self._max_seq_len += _SHORT_CONTEXT
        self.edits.append(edit)
        self.save()

    def correct(self):
        self._envs[-1]["args"]["slow_s"] = self._envs[-1]["args"].pop("slow_z")
        self.save()

    def set_limits(self, step, max_steps=None, max_epochs=_FAR_EPOCHS):
        self.max_steps, self.max_epochs = max_steps, max_epochs
        self.edits.append(Edit("limits", step))
        self.save()

    def take_down(self, service, seconds):
        """Returns when it is back."""
        until, path = time.time() + seconds, self.folder / f"{service}-is-down-until"
        path.touch()
        os.utime(path, (until, until))
        return until

    def save(self):
        for name, rows in self.rows.items():
            (self.folder / f"{name}.txt").write_text("\n".join(rows))
        write_config(
            self.folder,
            self._model,
            max_steps=self.max_steps,
            seed=self._seed,
            model={"max_seq_len": self._max_seq_len},
            orchestrator={
                "max_epochs": self.max_epochs,
                "max_staleness": 2,
                "max_inflight_rollouts": 40,
                "max_retries": 100,  # a worker's death may be charged to a rollout, and none is to be given up
                "min_chunk_groups": 2,
                "eval": {"interval": 10},
                "env": self._envs,
                "listen": f"127.0.0.1:{self.joining_port}",
            },
            inference={"port": self._port},
            trainer={"ranks": self._ranks},
            checkpoint={"interval": 7},
            keep={"batches": 3},
            cluster={
                "stop_timeout_s": GRACE_S,
                "max_restarts": 20,
                "restart_backoff_s": 0.05,
                "heartbeat_timeout_s": 20,
                "link_timeout_s": LINK_TIMEOUT_S,
            },
        )

    def _add_env(self, name, rows, slow_s, **settings):
        def row(index):
            traits = [{0: "easy", 1: "hard"}.get(index % 6), "slow" * (index % 4 == 3)]
            return " ".join([str(next(self._numbers)), *filter(None, traits)])

        self.rows[name] = [row(index) for index in range(rows)]
        args = {"folder": str(self.folder), "name": name, "slow_s": slow_s, "api_key": self._key}
        self._envs.append({"id": str(self._write_code(name, 0.0)), "name": name, "args": args, **settings})

    def _write_code(self, name, bonus):
        path = self.folder / f"marked_{name}.py"
        path.write_text(_CODE.format(bonus=bonus))
        return path
