"""`rl schema`."""

import argparse
import json

from contracts.config.schema import json_schema


def main(argv: list[str]) -> int:
    about = "Print the config's JSON Schema. Editors find it by a config's first line: #:schema ./rl.schema.json"
    argparse.ArgumentParser(prog="rl schema", description=about).parse_args(argv)
    print(schema_text(), end="")
    return 0


def schema_text() -> str:
    return json.dumps(json_schema(), indent=2) + "\n"
