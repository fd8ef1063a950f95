"""The server as the first process of a container."""

import os
import signal
import subprocess
import tempfile
from pathlib import Path

from harness import BINARY, kernel, until
from harness.server import Server


class Supervised(Server):
    command = ("supervise", "serve")


def child(pid: int) -> int:
    return int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0])


def test_sandboxes_stay_in_the_containers_cgroup_and_outlive_its_server(
    server: Server, scratch: Path, tiny_root: Path
) -> None:
    inside, pod = (
        Supervised(Path(tempfile.mkdtemp(dir=scratch))),
        kernel.CGROUPS / f"hibernal-pod-{os.getpid()}",
    )
    # This is how a privileged pod finds the machine.
    steps = ["mount -o remount,bind,ro /sys", "mount -o remount,bind,noexec,strictatime /dev", 'exec "$@"']
    if is_v2 := (kernel.CGROUPS / "cgroup.controllers").exists():
        pod.mkdir()
        steps[:0] = [f"echo 0 >{pod}/cgroup.procs", f"echo 1 >{pod}/memory.oom.group"]
    inside.wrapper = ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-ec", "; ".join(steps), "sh"]
    try:
        inside.start()
        inside.cli("template", "import", "base", str(tiny_root))
        box, first = inside.create(), child(inside.process.pid)
        box.out("echo memory >/dev/shm/token")
        if is_v2:
            assert (pod / f"hibernal-{inside.owner}" / box.id).is_dir()
            assert (pod / "memory.oom.group").read_text() == "0\n"
        os.kill(child(first), signal.SIGKILL)
        until(lambda: inside.log.read_text().count("listening on") == 2, 120)
        box.pause("hibernated")
        assert (box.out("cat /dev/shm/token"), box.info()["recovery"]) == ("memory", None)
        inside.purge_all()
        os.kill(first, signal.SIGTERM)
        assert inside.process.wait(120) == 0
    finally:
        inside.kill()
        kernel.wipe(inside.directory, inside.owner)
        kernel.remove_cgroups(pod.name.removeprefix("hibernal-"))


def test_signal_to_hibernate_reaches_the_server(scratch: Path, tiny_root: Path) -> None:
    server = Supervised(Path(tempfile.mkdtemp(dir=scratch)))
    try:
        server.start()
        server.cli("template", "import", "base", str(tiny_root))
        (box := server.create()).out("echo memory >/dev/shm/token")
        server.process.send_signal(signal.SIGUSR1)
        assert server.process.wait(120) == 0 and kernel.cgroups(server.owner) == []
        server.start()
        assert box.out("cat /dev/shm/token") == "memory"
    finally:
        if server.process.poll() is None:
            server.stop()
        kernel.wipe(server.directory, server.owner)


def test_services_with_public_addresses_have_to_be_denied(tmp_path: Path) -> None:
    def refusal(*flags: str) -> str:
        command = [str(BINARY), "serve", f"--data-dir={tmp_path}", "--listen=none", *flags]
        env = os.environ | {"KUBERNETES_SERVICE_HOST": "203.0.113.99"}
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60).stderr

    assert "add their range to --egress-deny" in refusal()
    assert "cannot listen" in refusal("--egress-deny=203.0.113.0/24")
