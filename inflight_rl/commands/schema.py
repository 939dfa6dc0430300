"""`rl schema`."""

from inflight_rl.commands.arguments import command_parser
from inflight_rl.scaffold.config import schema_text


def main(argv: list[str]) -> None:
    about = "Print the config's JSON Schema. Editors find it by a config's first line: #:schema ./rl.schema.json"
    command_parser("schema", about).parse_args(argv)
    print(schema_text(), end="")
