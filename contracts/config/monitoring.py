"""`[log]` and `[trackers]`."""

from pydantic import Field, PositiveFloat

from contracts.config.section import Section


class LogConfig(Section):
    live: bool = True
    """In a terminal, `rl train` draws the live view. If false, it prints a line a step, as it does when piped."""
    json_lines: bool = False
    """Each entry of the files in `logs/` is a JSON object."""


class WandbConfig(Section):
    project: str = Field(default="inflight-rl", pattern=r"^[^/\\#?%:]{1,128}$")
    """The project that the run is listed in."""
    entity: str | None = None
    """The team or user. By default, that of the key."""
    name: str | None = None
    """The run's name. By default, that of the run folder."""
    tags: list[str] = []
    """Tags of the run."""
    offline: bool = False
    """Write to `trackers/wandb/` only, for a later `wandb sync`."""


class TrackersConfig(Section):
    tensorboard: bool = False
    """Write curves to `trackers/tensorboard/`. Needs the extra `tensorboard`."""
    wandb: WandbConfig | None = None
    """Send curves to Weights & Biases. Needs the extra `wandb`, and `wandb login` or `WANDB_API_KEY`."""
    timeout_s: PositiveFloat = 120
    """A tracker that hangs for this long is started again."""
    finish_timeout_s: PositiveFloat = 20
    """How long a finished run waits for its trackers. `rl track RUN` sends what is left."""

    @property
    def enabled(self) -> list[str]:
        """Each name is also that of the client's module and of its extra."""
        return [name for name in ("tensorboard", "wandb") if getattr(self, name)]
