"""The file that editors check a config with."""

import json

from contracts.config.schema import json_schema


def schema_text() -> str:
    return json.dumps(json_schema(), indent=2) + "\n"
