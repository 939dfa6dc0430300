"""The run that a member joins, and how to connect to it."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from websockets.exceptions import InvalidStatus, WebSocketException

from contracts.joining import link
from contracts.joining.messages import KEY_VARIABLE, RELEASE_HEADER, release
from inflight_common.errors import ConfigError
from inflight_common.secrets import remember
from inflight_common.text import printable


class RunAddress:
    def __init__(self, url: str, certificate: Path | None = None) -> None:
        """`certificate` is trusted in place of the system's authorities."""
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not (parts.hostname and parts.port) or parts.username:
                raise ValueError
        except ValueError:
            raise ConfigError(
                "--join takes the address of a run's orchestrator.listen. Write it as http://host:port, or with https."
            ) from None
        self.url, self.host = f"{parts.scheme}://{parts.netloc}", parts.hostname
        self.key = remember(os.environ.get(KEY_VARIABLE, "").strip())
        if not (self.key and self.key.isascii() and self.key.isprintable()):
            raise ConfigError(f"joining needs the run's key. Export the content of its file `key` as {KEY_VARIABLE}.")
        if certificate and parts.scheme == "http":
            raise ConfigError("--certificate is for an address that starts with https. Change one of them.")
        try:
            self._tls = ssl.create_default_context(cafile=certificate) if parts.scheme == "https" else None
        except OSError as error:
            raise ConfigError(f"--certificate: can't read {certificate}: {error}. Give a PEM file.") from None

    def arguments(self, path: str) -> dict[str, Any]:
        """Of `connect`. A proxy would hide this host's address, at which its server is called."""
        headers = {"Authorization": f"Bearer {self.key}", RELEASE_HEADER: release()}
        uri = self.url.replace("http", "ws", 1) + path
        return {"uri": uri, "additional_headers": headers, "ssl": self._tls, "proxy": None, **link.OPTIONS}

    @contextmanager
    def connecting(self) -> Iterator[None]:
        """Tells a refusal from a failure that may pass."""
        try:
            yield
        except ssl.SSLCertVerificationError as error:
            raise ConfigError(
                f"the certificate of {self.url} is not trusted: {error.verify_message}. Give it, or its authority's, "
                "with --certificate, and join by a name that it holds."
            ) from None
        except InvalidStatus as error:
            if error.response.status_code >= 500:
                raise link.LinkError(f"it answered HTTP {error.response.status_code}") from None
            said = printable(bytes(error.response.body[:300]).decode(errors="replace").strip())
            raise ConfigError(f"{self.url} refuses to be joined: {said}") from None
        except (ssl.SSLError, WebSocketException, EOFError) as error:
            raise link.LinkError(f"{error}. The address starts with https if the run has orchestrator.tls") from None
        except OSError as error:
            raise link.LinkError(str(error) or "the connection timed out") from None
