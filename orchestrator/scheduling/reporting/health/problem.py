"""What a health check finds."""

from msgspec import Struct


class Problem(Struct, frozen=True):
    name: str  # for scripts
    env: str | None  # None where it is the whole run's
    step: int  # the first that shows it
    cause: str
    help: str
    count: int = 0  # of the groups, examples or rollouts that it has cost
    benign: bool = False  # worth knowing, but nothing has gone wrong
    over: bool = False  # the run has recovered from it

    @property
    def text(self) -> str:
        return f"{self.cause} {self.help}"


def steps_text(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first} to {last}"
