"""Runs inside the sandbox: calls a solution on each input, and writes each result as a line of JSON.

The solution shares this process and can write what it likes. That gains it nothing: the expected results stay outside.
"""

import io
import json
import os
import resource
import sys
from typing import Any


class Discard(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)


def main() -> None:
    job = json.load(sys.stdin)
    limits = {"AS": job["memory_mib"] << 20, "CPU": job["cpu_s"], "NOFILE": 32, "FSIZE": 0, "CORE": 0}
    for name, most in limits.items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (most, most))
    results = os.fdopen(os.dup(1), "w", buffering=1)
    os.close(1)
    os.close(2)
    sys.stdout = sys.stderr = Discard()
    print("started", file=results)
    names: dict[str, Any] = {"__name__": "solution"}
    exec(job["source"], names)
    for arguments in job["inputs"]:
        try:
            line = json.dumps(names[job["function"]](*arguments), sort_keys=True)
        except Exception:
            line = "raised"
        print(line, file=results)


if __name__ == "__main__":
    main()
