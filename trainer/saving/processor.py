"""A model that sees is saved with its processor's settings, without which it would read only text."""

import shutil
from pathlib import Path

from transformers.utils import cached_file

_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def copy_processor(name: Path | str, folder: Path) -> None:
    for file in _FILES:
        if found := cached_file(
            name, file, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
        ):
            shutil.copyfile(found, folder / file)
