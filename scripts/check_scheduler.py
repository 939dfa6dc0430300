"""Drive the scheduler through random workloads, failures and crashes, auditing it after every event."""

import argparse
import sys
import time

from testkit.scheduling.sabotage import BUGS
from testkit.scheduling.world import check_seeds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100_000, help="how many (default: %(default)s)")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--sabotage", action="store_true", help="put bugs in, and see that each is caught")
    arguments = parser.parse_args()
    if arguments.sabotage:
        results = [bug.first_caught() for bug in BUGS]
        for bug, caught in zip(BUGS, results, strict=True):
            print(f"{bug.description}: " + (f"caught by seed {caught[0]} ({caught[1]})" if caught else "NOT CAUGHT"))
        return 0 if all(results) else 1
    seen = check_seeds(range(arguments.first, arguments.first + arguments.seeds))
    print(f"{arguments.seeds} seeds, no violation, {time.process_time():.0f} s of CPU")
    print(", ".join(f"{name}: {count}" for name, count in sorted(seen.items())))
    return 0


if __name__ == "__main__":
    sys.exit(main())
