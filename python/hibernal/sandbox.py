"""One sandbox."""

import base64
import json
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .errors import CommandFailed, HibernalError, NotFound, Unavailable
from .records import Checkpoint, Recovery, Result, parse_time
from .transport import Transport

if TYPE_CHECKING:
    import e2b


class Sandbox:
    def __init__(self, transport: Transport, id: str) -> None:
        self._transport, self.id = transport, id

    def _call(self, method: str, *path: str, **options: Any) -> Any:
        try:
            return self._transport.call(method, ["sandboxes", self.id, *path], **options)
        except HibernalError as error:
            self._wake_if_asleep(error)
        return self._transport.call(method, ["sandboxes", self.id, *path], **options)

    def _wake_if_asleep(self, error: HibernalError) -> None:
        if error.code != "asleep":
            raise error
        self._call("POST", "resume")

    def run(
        self,
        command: str | Sequence[str],
        *,
        key: str,
        cwd: str | None = None,
        user: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        check: bool = True,
    ) -> Result:
        """Starts the command at most once for `key`, and returns when its result and its files are saved.

        A string is for `sh -c`. Another call with the key follows the command or replays its result.
        It wakes the sandbox, also if that is paused meanwhile.
        Raises OutcomeUnknown if a crash has left it open whether the command ran.
        """
        argv = ["sh", "-c", command] if isinstance(command, str) else list(command)
        body = {"argv": argv, "cwd": cwd, "user": user, "env": {**(env or {}), "HIBERNAL_OP": key}}

        def attempt() -> Result:
            try:
                return self._collect(body | {"timeout_seconds": timeout})
            except HibernalError as error:
                self._wake_if_asleep(error)
            return self._collect(body | {"timeout_seconds": timeout})

        result = self._transport.retrying(attempt)
        if check and result.code != 0:
            raise CommandFailed(result)
        return result

    def _collect(self, body: dict[str, Any]) -> Result:
        output, retry, lost = {"stdout": bytearray(), "stderr": bytearray()}, None, 0
        for line in self._transport.lines("POST", ["sandboxes", self.id, "commands"], json=body):
            match line["type"]:
                case "started":
                    retry = line.get("retry")
                case "stdout" | "stderr" as stream:
                    output[stream] += line.get("text", "").encode() + base64.b64decode(line.get("base64", ""))
                case "lost":
                    lost += line["length"]
                case "exited":
                    stdout, stderr = (data.decode(errors="replace") for data in output.values())
                    rolled_back = retry == "rolled_back"
                    return Result(
                        line["code"], line["reason"], stdout, stderr, bool(retry), rolled_back, lost
                    )
        raise Unavailable("the command's stream ended early", "interrupted")

    def settle(self, key: str, *, ran: bool, code: int | None = None) -> None:
        """Says what has become of a command whose outcome is unknown."""
        self._call("POST", "operations", key, "settle", json={"ran": ran, "code": code})

    def save(self) -> str:
        """Returns the save's id, once all that was written before is in the store."""
        return str(self._call("POST", "saves")["id"])

    def put_checkpoint(self, name: str, value: Any, *, version: int) -> None:
        """Returns once the value, as JSON, is saved together with the sandbox's files."""
        document = json.dumps(value, allow_nan=False)
        self._call("PUT", "checkpoints", name, params={"version": version}, content=document)

    def checkpoint(self, name: str, *, accept: Collection[int]) -> Checkpoint | None:
        """None only if there is none. Raises UnknownVersion for a version that is not in `accept`."""
        try:
            found = self._call("GET", "checkpoints", name, params={"accept": list(accept)})
        except NotFound as error:
            if error.code == "not_found":
                return None
            raise
        return Checkpoint(found["version"], json.loads(found["document"]), parse_time(found["written_at"]))

    def recovery(self) -> Recovery | None:
        if not (found := self._call("GET")["recovery"]):
            return None
        save = found["save"] or {}
        return Recovery(
            at=parse_time(found["at"]),
            reason=found["reason"],
            detail=found["detail"],
            save=save.get("id"),
            saved_at=parse_time(save["at"]) if save else None,
            memory_kept=save.get("memory", False),
            commands=[command["argv"] for command in save.get("commands", [])],
        )

    def e2b(self) -> "e2b.Sandbox":
        """The same sandbox, awake, for files, terminals and all else. It talks to this server alone."""
        import e2b

        url, domain = self._transport.url, self._transport.call("GET", ["status"])["domain"]
        # The SDK takes sandbox_url, but leaves it out of its types.
        options: dict[str, Any] = {"api_url": url, "sandbox_url": url, "domain": domain, "debug": False}
        return e2b.Sandbox.connect(self.id, api_key=self._transport.key, **options)
