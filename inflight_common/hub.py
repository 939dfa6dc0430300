"""Whether a hub name or a folder is a model that writes text, told from its config.json without loading it."""

import json
import os
import re
from pathlib import Path

from inflight_common.errors import ConfigError

_HUB_S = 10
_NAME_A_MODEL = "Give a hub name, such as HuggingFaceTB/SmolLM2-135M-Instruct, or a saved model's folder."


def check_model_name(name: str) -> None:
    path = _local_config(name) or _hub_config(name)
    try:
        kinds = json.loads(path.read_bytes()).get("architectures") or []
    except (OSError, ValueError, AttributeError):
        raise ConfigError(f"model.name: {path} is not a model's config. Save or download the model again.") from None
    if kinds and all(
        re.search(r"For(MaskedLM|\w+Classification|QuestionAnswering)$|BertModel$", kind) for kind in kinds
    ):
        raise ConfigError(f"model.name: {name} is a {kinds[0]}, which writes no text. {_NAME_A_MODEL}")


def _local_config(name: str) -> Path | None:
    folder = Path(name)
    if not os.path.exists(name):  # noqa: PTH110
        if folder.is_absolute() or name.startswith((".", "~")) or (name.count("/") > 1 and "://" not in name):
            raise ConfigError(f"model.name: there is no folder {folder.absolute()}. {_NAME_A_MODEL}")
        return None
    if (folder / "config.json").is_file():
        return folder / "config.json"
    fix = _NAME_A_MODEL
    if (folder / "run.json").is_file():
        fix = f"It is a run: name one of {folder}/weights/step_N, or go on from it with `rl fork`."
    elif (folder / "adapter_config.json").is_file():
        fix = "It is a LoRA adapter: merge it into its model first, as `rl export` does."
    raise ConfigError(f"model.name: {folder} has no config.json, so it is no model folder. {fix}")


def _hub_config(name: str) -> Path:
    if address := re.match(r"https?://(?:huggingface|hf)\.co/([^/]+/[^/?#]+)", name):
        raise ConfigError(f'model.name is a web address. Give the name alone: "{address[1]}".')
    if ":" in name or "gguf" in name.lower():
        raise ConfigError(f"model.name: {name} is for Ollama or llama.cpp, and can't be trained. {_NAME_A_MODEL}")

    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(name, "config.json")
        return Path(cached if isinstance(cached, str) else hf_hub_download(name, "config.json", etag_timeout=_HUB_S))
    except errors.GatedRepoError:
        fix = f"It is gated: accept its terms at https://huggingface.co/{name}, and export HF_TOKEN."
    except errors.LocalEntryNotFoundError:
        fix = f"The hub is out of reach: check the network and HF_HUB_OFFLINE. {_NAME_A_MODEL}"
    except Exception:  # the hub's client raises many unrelated types
        fix = f"{_NAME_A_MODEL} A private model needs HF_TOKEN."
    raise ConfigError(f'model.name: "{name}" is no folder, and the Hugging Face hub did not give it. {fix}')
