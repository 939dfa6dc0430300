"""Checks that stop a doomed start within seconds, before anything heavy is imported."""

import errno
import socket
from pathlib import Path

from contracts.config.model import ModelConfig
from contracts.errors import ConfigError

_HUB_TIMEOUT_S = 10


def check_model(model: ModelConfig) -> None:
    if model.chat_template and not Path(model.chat_template).is_file():
        raise ConfigError(f"model.chat_template: there is no file {model.chat_template}. Give a Jinja file's path.")
    folder = Path(model.name)
    if (folder / "config.json").is_file():
        return
    fix = "Set model.name to a hub name, such as HuggingFaceTB/SmolLM2-135M-Instruct, or to a saved model's folder."
    if folder.exists():
        raise ConfigError(f"model.name: {folder} has no config.json, so it is no model folder. {fix}")
    if folder.is_absolute() or model.name.startswith((".", "~")) or model.name.count("/") > 1:
        raise ConfigError(f"model.name: there is no folder {folder}. {fix}")

    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        if not isinstance(try_to_load_from_cache(model.name, "config.json"), str):
            hf_hub_download(model.name, "config.json", etag_timeout=_HUB_TIMEOUT_S)
    except Exception as error:  # the hub's client raises many unrelated types
        raise ConfigError(
            f'model.name: "{model.name}" is no folder, and the Hugging Face hub did not give it '
            f"({type(error).__name__}). {fix} A gated or private model needs HF_TOKEN."
        ) from None


def check_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(
                f"port {port} on {host} is in use. Stop what holds it, or choose another with --inference.port."
            ) from None
        raise ConfigError(f"can't listen on {host}:{port}: {error}. Check inference.host and inference.port.") from None
