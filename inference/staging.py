"""Rebuilds patched weights on a server's own disk. vLLM runs it in our Python, as `staging PLACE FOLDER`."""

import sys
from pathlib import Path

from contracts.store import replica
from contracts.store.weights import Weights
from inflight_common.errors import RunError
from inflight_common.runtime.process import run_main


def stage(published: Path, place: Path) -> Path:
    """`published` is a version's folder in the run folder."""
    try:
        return replica.rebuild(Weights(published.parent), int(published.name.removeprefix("step_")), place)
    except ValueError:
        raise RunError(f"{published} is no folder of published weights.") from None
    except OSError as error:
        raise RunError(f"can't rebuild {published} in {place}: {error}. Make room, or set TMPDIR.") from None


if __name__ == "__main__":
    run_main("staging", lambda: print(stage(Path(sys.argv[2]), Path(sys.argv[1]))))
