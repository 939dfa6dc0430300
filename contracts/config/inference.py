"""`[inference]`."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from contracts.config.section import Section


class InferenceConfig(Section):
    urls: list[str] = []
    """Running servers, as http://host:port/v1. Empty: we start one."""
    backend: Literal["auto", "vllm", "embedded"] = "auto"
    """The server that we start. "auto" is vLLM where there are GPUs and it is installed, else the embedded one."""
    host: str = "127.0.0.1"
    """The address that a server we start listens on."""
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
    """A server that takes longer than this to answer a health check is taken out."""
    reload_timeout_s: PositiveFloat = 600
    """A server that takes longer than this to load weights is taken out."""
    recompute_on_update: bool = False
    """Recompute the KV cache of running requests after an update. Otherwise they go on with the old one."""
    cpu_threads: PositiveInt | None = None
    """Threads of a server on the CPU. By default it and the trainer share the cores."""

    @property
    def server_urls(self) -> list[str]:
        """Where the orchestrator finds its servers."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return self.urls or [f"http://{f'[{host}]' if ':' in host else host}:{self.port}/v1"]
