"""`[cluster]`: where the parts run, and how they are stopped and restarted."""

from typing import Annotated

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from contracts.config.section import Section


def _one_line(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError(f"{text!r} can't stand in a job script. Give one line of text.")
    return text


def _one_option(text: str) -> str:
    if not text.startswith("--") or " " in text.partition("=")[0]:
        raise ValueError(f'{text!r} is not one option of sbatch. Write each in its long form, as "--qos=high".')
    return text


Line = Annotated[str, AfterValidator(_one_line)]


class SlurmConfig(Section):
    inference_nodes: NonNegativeInt = 0
    """Nodes that each run one server, beside the `trainer.nodes`. A job of one node divides that node's GPUs."""
    worker_nodes: NonNegativeInt = 0
    """More nodes, with no GPUs, that each run `rl worker`. They need `orchestrator.listen`."""
    worker_partition: Line | None = None
    """Of those nodes. By default, `partition`."""
    gpus_per_node: NonNegativeInt = 8
    """GPUs to ask for on each node. 0 asks for none."""
    cpus_per_node: PositiveInt | None = None
    """CPUs to ask for on each node. By default the job takes whole nodes, with all their memory."""
    partition: Line | None = None
    """By default, the cluster's."""
    account: Line | None = None
    """The account to charge."""
    time: str | None = Field(default=None, pattern=r"^([0-9]+-)?[0-9]+(:[0-9]+){0,2}$")
    """The time limit, as "24:00:00". Shortly before it, the job requeues itself, and then resumes."""
    checkpoint_time_s: NonNegativeFloat | None = None
    """Time reserved for the last checkpoint before the limit. By default a tenth of `time`, and at most 600."""
    options: list[Annotated[Line, AfterValidator(_one_option)]] = []
    """More options of sbatch, such as ["--qos=high"]."""
    setup: list[str] = []
    """Lines of bash that the job runs first, such as ["module load cuda"]."""
    rendezvous_port: int = Field(default=29500, ge=1, le=65535)
    """The port of the trainer's rendezvous, on its first node."""


class ClusterConfig(Section):
    inference_gpus: PositiveInt | None = None
    """GPUs for the server, where it is on the trainer's host. By default those that `trainer.ranks` leaves, or half."""
    stop_timeout_s: PositiveFloat = 30
    """The grace period: how long the parts get to end after a signal or a failure. It starts anew as a save gets on."""
    max_restarts: NonNegativeInt = 5
    """How often a part that died or froze is started again with no step published in between. Then the run fails."""
    restart_backoff_s: PositiveFloat = 1
    """The pause before a restart. It doubles with each one in a row, up to a minute."""
    heartbeat_timeout_s: PositiveFloat = 300
    """A process that gives no heartbeat for this long is killed. One that the system shows as stopped gets a tenth."""
    link_timeout_s: float = Field(default=10, ge=1)
    """A server or a host of workers that joined, and is silent for this long, is lost. Others take over its work."""
    server_linger_s: PositiveFloat | None = 300
    """How long a server that was started by hand serves on after its run has finished. "None": for good."""
    slurm: SlurmConfig | None = None
    """With this table, `rl train` submits a Slurm job."""
