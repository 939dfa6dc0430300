"""The base of every table in the config."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict


def server_url(url: str) -> str:
    """In the form http://host:port/v1, from that or from the same without /v1."""
    parts = urlsplit(url)
    if parts.username or parts.password:
        raise ValueError("an address is saved and shown, so it can't hold a password. Use api_key_env.")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f'"{url}" is not the address of a server. Write it as http://host:port/v1.')
    return url.rstrip("/") + ("" if parts.path.strip("/") else "/v1")


ServerUrl = Annotated[str, AfterValidator(server_url)]

# For a key with named values. Configs are saved and compared in the released spelling, so the other is no change.
AMERICAN_SPELLINGS = {"centered": "centred"}
EitherSpelling = Annotated[str, AfterValidator(lambda value: AMERICAN_SPELLINGS.get(value, value))]


class Section(BaseModel):
    """Unknown keys and wrong types are errors. The docstring under a field is its entry in the manual."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )
