"""The bash kernel."""

import os
import signal
from typing import Any

from ipykernel.kernelbase import Kernel

from .launch import launch
from .shell import Shell


class BashKernel(Kernel):
    implementation = "hibernal"
    implementation_version = "1"
    banner = ""
    language_info = {"name": "bash", "mimetype": "text/x-sh", "file_extension": ".sh"}

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # An interrupt goes to the process group and is meant for the shell, which would inherit SIG_IGN.
        signal.signal(signal.SIGINT, lambda *_: None)
        self._bash = Shell()

    def pre_handler_hook(self) -> None:
        """The base class would make an interrupt raise KeyboardInterrupt."""

    def post_handler_hook(self) -> None:
        """There is no signal handler to put back."""

    async def do_execute(self, code: str, *_: Any, **__: Any) -> dict[str, Any]:
        metadata = self.get_parent("shell")["metadata"]
        os.environ.update(variables := metadata.get("sandbox_env", {}))
        self._bash.export(variables)
        self._replace_ended_shell()
        status = self._bash.run(code, metadata.get("cell_env", {}), self._publish)
        self._replace_ended_shell()
        if status == 0:
            return {"status": "ok", "execution_count": self.execution_count}
        error = {"ename": "ExitStatus", "evalue": str(status), "traceback": []}
        self.send_response(self.iopub_socket, "error", error)
        return {"status": "error", "execution_count": self.execution_count} | error

    def _replace_ended_shell(self) -> None:
        if self._bash.has_ended:
            self._publish("stderr", "The shell has ended, and a new one takes its place.\n")
            self._bash.close()
            self._bash = Shell()

    def _publish(self, stream: str, text: str) -> None:
        self.send_response(self.iopub_socket, "stream", {"name": stream, "text": text})


if __name__ == "__main__":
    launch(BashKernel)
