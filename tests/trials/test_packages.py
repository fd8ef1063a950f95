"""Each way of installing, by the main job. The .deb is in test_machine.py."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pytest

from harness import BASE, BINARY, ROOT, kernel, sh, until
from harness.job import main_job
from harness.server import Server
from harness.world import Files, Web, World


@pytest.fixture
def home(scratch: Path) -> Iterator[Path]:
    yield (home := Path(tempfile.mkdtemp(dir=scratch)))
    shutil.rmtree(home)


def within(root: Path, data: Path) -> list[str]:
    """Runs a program as the first process of a container, which has nothing of this machine but `data`."""
    data.mkdir(exist_ok=True)
    script = f"""mount --bind {root} {root}; cd {root}; mkdir -p old .{data}; touch etc/resolv.conf
        mount --bind {data} .{data}; mount -t proc proc proc; mount --rbind /sys sys; mount --rbind /dev dev
        pivot_root . old; umount --lazy old; exec "$@" """
    return ["unshare", "--mount", "--pid", "--kill-child", "sh", "-ec", script, "sh"]


def run_through_a_stop(server: Server, stop: signal.Signals, base: Path | None = BASE) -> None:
    """The stop takes every process with it, so only CRIU can keep the job's."""

    def outage() -> None:
        pid = server.process.pid
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        os.kill(int(children[0]) if server.wrapper else pid, stop)
        assert server.process.wait(120) == 0, server.log.read_text()
        until(lambda: kernel.cgroups(server.owner) == [])
        server.start()

    try:
        server.start()
        if base:
            server.cli("template", "import", "base", str(base))
        main_job(server, outage)
    finally:
        server.kill()
        kernel.wipe(server.directory, server.owner)
    assert " ERROR " not in server.log.read_text()


def test_tarball_brings_criu_with_its_libraries(home: Path) -> None:
    (root := home / "root").mkdir()
    sh(f"""cd {root}; tar -xf {ROOT}/target/system.tar; rm usr/lib/*/lib{{protobuf-c,net,nl-3}}.so*
        tar -xf {BINARY.with_name("hibernal.tar.gz")} --strip-components=1 -C usr/local --no-overwrite-dir""")
    assert "GNU GENERAL PUBLIC LICENSE" in (root / "usr/local/share/doc/hibernal/criu.COPYING").read_text()
    server = Server(home / "data")
    server.program, server.wrapper = Path("/usr/local/bin/hibernal"), within(root, server.directory)
    run_through_a_stop(server, signal.SIGUSR1)


@pytest.mark.timeout(900)
def test_image_builds_base_at_first_use_and_hibernates_when_its_container_is_stopped(home: Path) -> None:
    version = subprocess.check_output([BINARY, "--version"], text=True).split()[1]
    sh(f"""cd {home}; mkdir layout; tar -xf {BINARY.with_name("image.tar")} -C layout
        umoci unpack --image layout:{version} bundle""")
    program, *command = json.loads((home / "bundle/config.json").read_text())["process"]["args"]
    assert (home / "bundle/rootfs/usr/local/share/doc/criu/criu.COPYING").exists()
    with Web(("127.0.0.1", 0), partial(Files, directory=str(ROOT / "target/archive"))) as archive:
        World.serve(archive)
        mirror = f"--build-variables=DEBIAN_MIRROR=http://127.0.0.1:{archive.server_address[1]}"
        server = type("Contained", (Server,), {"command": tuple(command)})(home / "data", mirror)
        server.program, server.wrapper = Path(program), within(home / "bundle/rootfs", server.directory)
        run_through_a_stop(server, signal.SIGTERM, base=None)
        archive.shutdown()


def test_cargo_install_gives_a_binary_that_needs_only_criu(home: Path) -> None:
    server = Server(home / "data", f"--criu={shutil.copy(ROOT / 'target/criu', home)}")
    server.program = Path(shutil.copy(ROOT / "target/installed/bin/hibernal", home))
    run_through_a_stop(server, signal.SIGUSR1)
