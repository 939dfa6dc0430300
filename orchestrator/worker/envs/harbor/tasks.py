"""A folder of Harbor's tasks, as examples."""

from pathlib import Path

from inflight_common.errors import ConfigError
from orchestrator.worker.envs.interface import Example


def read_tasks(path: str) -> list[Example]:
    """`path` is one task, or holds them. A task that is not whole is an error, since leaving it out would be silent."""
    from harbor.models.task.task import Task

    root = Path(path).expanduser()
    files = sorted(root.glob("task.toml")) or sorted(root.glob("*/task.toml"))
    if not files:
        raise ConfigError(f"{root.absolute()} holds no task. Each is a folder with a task.toml and an instruction.md.")
    examples: list[Example] = []
    for folder in (file.parent for file in files):
        try:
            task = Task(folder)
        except (OSError, ValueError) as error:
            raise ConfigError(f"the task {folder} is not valid: {' '.join(str(error).split())}") from None
        row = {"example_id": folder.resolve().name, "prompt": task.instruction, "path": str(folder)}
        examples.append(row | {"checksum": task.checksum})  # so that a resume sees an edit of its tests
    return examples
