"""An environment that `inflight_rl.train` or `evaluate` was given as an object. Not for config files.

The caller pickles it into a private folder that lasts as long as the call. It stays out of the run folder, since a
closure may hold a key, and since nothing in a run folder is ever unpickled.
"""

import hashlib
import os
import pickle
import sys
from pathlib import Path

from inflight_common.errors import ConfigError

ID = "python"
FOLDER_VARIABLE = "INFLIGHT_HANDED_OVER"


def hand_over(folder: Path, name: str, env: object) -> None:
    import cloudpickle  # writes functions of a script or a notebook by value

    try:
        pickled = cloudpickle.dumps(env)
    except Exception as error:  # objects raise what they like
        raise ConfigError(
            f'the environment "{name}" can\'t be sent to its worker process ({error}). Create clients, locks and open '
            "files inside the functions that use them, or pass a function that builds the environment."
        ) from None
    # Functions of the caller's other modules go by name, so the worker has to look where the caller does.
    _file(folder, name).write_bytes(pickle.dumps(([str(Path(entry).absolute()) for entry in sys.path], pickled)))


def load_environment(name: str) -> object:
    folder = os.environ.get(FOLDER_VARIABLE)
    if not folder or not _file(Path(folder), name).is_file():
        raise ConfigError(f'"{name}" is a Python object. Pass it again, as inflight_rl.train(config, envs).')
    search_path, pickled = pickle.loads(_file(Path(folder), name).read_bytes())
    sys.path += [entry for entry in search_path if entry not in sys.path]
    env = pickle.loads(pickled)
    return env() if callable(env) else env


def _file(folder: Path, name: str) -> Path:
    return folder / f"{hashlib.sha256(name.encode()).hexdigest()}.pickle"
