"""A bash process that keeps its state from one cell to the next."""

import codecs
import fcntl
import os
import re
import select
import shlex
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress

# Only an interactive shell drops all that it is running at an interrupt, and carries on.
_COMMAND = ["/bin/bash", "--norc", "--noediting", "+o", "history", "+H", "+m", "-i"]


class Shell:
    def __init__(self) -> None:
        # Pairs of our end and the shell's end.
        self._stdout, self._stderr, self._status = _pipe(), _pipe(), _pipe()
        self._decoders = {
            name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")
        }
        stdin, self._commands = os.pipe()
        # The shell's own output is only its prompts, since each cell is redirected.
        self._process = subprocess.Popen(
            _COMMAND,
            stdin=stdin,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[self._stdout[1], self._stderr[1], self._status[1]],
        )
        os.close(stdin)
        # The pipes do not tell of its end, because background jobs hold them open.
        self._watcher = threading.Thread(target=self._report_end, daemon=True)
        self._watcher.start()

    @property
    def has_ended(self) -> bool:
        return self._process.returncode is not None

    def export(self, variables: dict[str, str]) -> None:
        self._type("".join(f"builtin export {it}\n" for it in _assignments(variables)))

    def run(self, code: str, variables: dict[str, str], publish: Callable[[str, str], None]) -> int:
        """Passes each piece of output to `publish` with its stream's name, and returns the exit status."""
        source = f"source /dev/fd/99 99<<<{shlex.quote(code)}"
        redirections = f"</dev/null >&{self._stdout[1]} 2>&{self._stderr[1]}"
        # The report has a line of its own, since an interrupt drops the rest of the cell's line.
        # It also undoes a cell's `set -e`, by which a later cell's failure would end the shell.
        report = f"builtin echo $? >&{self._status[1]}; builtin set +e"
        self._type(f"{' '.join(_assignments(variables))} {source} {redirections}\n{report}\n")

        streams = {self._stdout[0]: "stdout", self._stderr[0]: "stderr"}
        while True:
            ready, _, _ = select.select([*streams, self._status[0]], [], [])
            for fd, name in streams.items():
                # One read takes all that a pipe holds, so nothing written before the status is missed.
                if fd in ready and (text := self._decoders[name].decode(os.read(fd, 1 << 20))):
                    publish(name, text)
            if self._status[0] in ready:
                return int(os.read(self._status[0], 64).split()[0])

    def close(self) -> None:
        """For a shell that has ended."""
        self._watcher.join()
        for fd in (*self._stdout, *self._stderr, *self._status, self._commands):
            os.close(fd)

    def _type(self, text: str) -> None:
        with suppress(BrokenPipeError), open(self._commands, "wb", closefd=False) as commands:
            commands.write(text.encode())

    def _report_end(self) -> None:
        os.write(self._status[1], b"%d\n" % self._process.wait())


def _pipe() -> tuple[int, int]:
    """The shell's end gets a high number, which scripts leave alone."""
    read, write = os.pipe()
    high = fcntl.fcntl(write, fcntl.F_DUPFD_CLOEXEC, 100)
    os.close(write)
    return read, high


def _assignments(variables: dict[str, str]) -> list[str]:
    names = [name for name in variables if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)]
    return [f"{name}={shlex.quote(variables[name])}" for name in names]
