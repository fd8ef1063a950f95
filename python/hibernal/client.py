"""A server, and finding its sandboxes."""

import os
import uuid
from typing import Any

from .errors import Conflict, HibernalError, NotFound
from .sandbox import Sandbox
from .transport import Transport


class Hibernal:
    """By default the one that HIBERNAL_URL and HIBERNAL_API_KEY name.

    Calls that are safe to repeat are tried for `patience` seconds while the server is away.
    """

    def __init__(self, url: str | None = None, api_key: str | None = None, *, patience: float = 60) -> None:
        key = (api_key or os.environ.get("HIBERNAL_API_KEY", "")).strip()
        if not key:
            raise HibernalError(
                'set HIBERNAL_API_KEY; "hibernal env" on the server prints it', "unauthorized"
            )
        url = url or os.environ.get("HIBERNAL_URL", "").strip() or "http://127.0.0.1:8700"
        self._transport = Transport(url, key, patience)

    def get(self, name: str) -> Sandbox:
        """By name or id."""
        found = self._transport.call("GET", ["sandboxes", name])
        if found["state"] in ("removed", "purged"):
            raise NotFound(f"sandbox {name!r} was {found['state']}", "sandbox_not_found")
        return Sandbox(self._transport, found["id"])

    def open(self, name: str, **settings: Any) -> Sandbox:
        """The sandbox with that name, which is made if there is none, with the API's `settings`."""
        try:
            return self.get(name)
        except NotFound:
            pass
        try:
            options = {"json": settings | {"name": name}, "headers": {"Idempotency-Key": str(uuid.uuid4())}}
            return Sandbox(self._transport, self._transport.call("POST", ["sandboxes"], **options)["id"])
        except Conflict as error:
            if error.code != "already_exists":
                raise
            return self.get(name)

    def close(self) -> None:
        self._transport.http.close()
