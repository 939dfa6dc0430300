"""`[inference]`."""

from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from contracts.config.section import Section, ServerUrl
from contracts.config.vllm_args import read_overrides


class VllmConfig(Section):
    python: str | None = None
    """The Python of the virtual environment that has vLLM, or that environment's folder. By default, our own."""
    tensor_parallel_size: PositiveInt = 1
    """GPUs that hold one copy of the model between them."""
    data_parallel_size: PositiveInt | None = None
    """Copies of the model. By default, as many as the visible GPUs hold."""
    gpu_memory_utilization: float = Field(default=0.9, gt=0, le=1)
    """The share of each GPU's memory that vLLM takes. With `inference.kv_cache_gib`, only what must be free at its
    start, and by default nothing."""
    tool_call_parser: str = "auto"
    """The name of a vLLM tool parser. "auto" chooses one from the chat template."""
    reasoning_parser: str | None = None
    """The name of a vLLM reasoning parser, for a model whose thinking has tags that we don't know."""
    args: list[str] = []
    """More words for `vllm serve`, such as ["--max-num-seqs", "512"]. Those that would break training are refused."""

    @field_validator("args")
    @classmethod
    def _trainer_can_follow_the_overrides(cls, args: list[str]) -> list[str]:
        read_overrides(args)
        return args

    @property
    def hf_overrides(self) -> dict[str, Any]:
        """What `args` changes in the model's config."""
        return read_overrides(self.args)


class InferenceConfig(Section):
    urls: list[ServerUrl] = []
    """Running servers, as http://host:port/v1. Empty: we start one."""
    joined_only: bool = False
    """Start no server, and wait for some to [join](joining.md)."""
    backend: Literal["auto", "vllm", "embedded"] = "auto"
    """The server that we start. "auto" is vLLM where a GPU is visible, else the embedded one."""
    host: str = "127.0.0.1"
    """The address that a server we start listens on. With `orchestrator.listen`, by default that one's."""
    port: int = Field(default=8000, ge=1, le=65535)
    """The port of a server that we start."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Of the served and the published weights. "auto" is bfloat16 on GPUs and float32 on CPUs."""
    api_key_env: str = "INFLIGHT_API_KEY"
    """The environment variable that holds the servers' key. Where it is unset, the key in the run folder is used."""
    start_timeout_s: PositiveFloat = 1800
    """How long the orchestrator waits for the first server to come up."""
    outage_timeout_s: PositiveFloat = 300
    """How long the run waits once no server is left."""
    health_timeout_s: PositiveFloat = 30
    """A server that takes longer than this to answer a health check is unhealthy, and gets no requests."""
    reload_timeout_s: PositiveFloat = 600
    """A server that takes longer than this to load weights is unhealthy, and gets no requests."""
    weight_check_share: float = Field(default=0.02, gt=0, le=1)
    """The share of a server's time that it may spend hashing its live weights, to show that updates change them. The
    first updates are always checked, and 1 checks every one."""
    recompute_on_update: bool = False
    """Recompute the KV cache of running requests after an update. Otherwise they go on with the old one."""
    kv_cache_gib: PositiveFloat | None = None
    """The size of each KV cache. By default 1 GiB on a CPU; on a GPU, the rest of vLLM's share of its memory, or for
    the embedded server a quarter of what is free."""
    cpu_threads: PositiveInt | None = None
    """Threads of a server on the CPU. By default half of the cores; the embedded server adds those that are idle."""
    vllm: VllmConfig = VllmConfig()

    @field_validator("urls")
    @classmethod
    def _each_server_is_listed_once(cls, urls: list[str]) -> list[str]:
        if repeated := next((url for url in urls if urls.count(url) > 1), None):
            raise ValueError(f"{repeated} is listed twice. Remove one.")
        return urls

    @property
    def own_url(self) -> str:
        """Where a server that we start is reached from its own machine."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://{f'[{host}]' if ':' in host else host}:{self.port}/v1"

    @property
    def server_urls(self) -> list[str]:
        """Where the orchestrator finds its servers."""
        return self.urls or [self.own_url] * (not self.joined_only)
