"""What root inside a sandbox cannot do."""

from pathlib import Path

import httpx
import pytest
from e2b import Sandbox

from harness import kernel
from harness.server import KEY, Box, Refused, Server


def test_root_inside_is_unprivileged_outside(server: Server, box: Box) -> None:
    (guest,) = kernel.processes(server.owner, f"{box.id}/guest")
    assert Path(f"/proc/{guest}/status").read_text().split("Uid:")[1].split()[0] == str(0x7000_0000)
    status = dict(
        line.split(":\t")
        for line in box.out("grep -E 'Seccomp:|CapEff' /proc/self/status", user="root").split("\n")
    )
    assert status == {"CapEff": "00000000a80425fb", "Seccomp": "2"}
    assert box.out("ls /proc/self/fd", user="root").split() == ["0", "1", "2", "3"]


@pytest.mark.parametrize(
    "script",
    [
        "mount -t tmpfs none /mnt",
        "unshare --user true",
        "mknod /tmp/device c 1 3",
        "echo 1 >/proc/sys/user/max_user_namespaces",
        "echo 9999 | tee $(find /sys/fs/cgroup -name pids.max)",
        "ip address add 192.0.0.3/29 dev eth0",
        "ls -l /proc/1/fd/3 && readlink /proc/1/fd/3",
        "head -c 1 /proc/1/environ /proc/$PPID/environ",
        "python -c 'open(\"/proc/1/mem\")'",
        "echo >>/dev/.hibernal/guest",
    ],
)
def test_root_is_refused(box: Box, script: str) -> None:
    result = box.run(script, user="root")
    assert result.code not in (0, 127), result


def test_guest_outlives_the_killing_of_everything_else(box: Box) -> None:
    boot = box.boot_id()
    box.run("kill -9 1; kill -STOP 1; kill -9 -1", user="root")
    assert box.boot_id() == boot


def test_links_in_a_sandbox_never_lead_to_the_host(box: Box, scratch: Path) -> None:
    canary = scratch / "canary"
    canary.write_text("host")
    box.out(f"ln -s {canary} link; ln -s ../../../../../..{scratch} up")
    for path in ["link", "up/canary", f"../../../..{canary}"]:
        with pytest.raises(Refused, match="not_found"):
            box.read(path)
    box.write(f"../../../..{canary}", b"sandbox")
    assert (canary.read_text(), box.read("link")) == ("host", b"sandbox")


def test_token_opens_only_its_own_sandbox_and_never_enters_it(server: Server) -> None:
    mine, other = (server.http.post("/v2/sandboxes", json={"templateID": "base"}).json() for _ in range(2))

    def stat(token: str) -> int:
        headers = {"E2b-Sandbox-Id": mine["sandboxID"], "E2b-Sandbox-Port": "49983", "X-Access-Token": token}
        return httpx.post(
            f"{server.url}/filesystem.Filesystem/Stat", json={"path": "/"}, headers=headers
        ).status_code

    assert [stat(token) for token in [mine["envdAccessToken"], other["envdAccessToken"], KEY, ""]] == [
        200,
        401,
        401,
        401,
    ]
    seen = (
        Sandbox.connect(mine["sandboxID"]).commands.run("env; cat /proc/[0-9]*/cmdline", user="root").stdout
    )
    assert mine["envdAccessToken"] not in seen and KEY not in seen


def test_variables_and_keys_are_not_stored_in_the_clear(server: Server) -> None:
    server.create(env={"SECRET": "swordfish-swordfish"}).out("true")
    stored = server.stored()
    assert b"sealed_env" in stored and b"swordfish" not in stored and KEY.encode() not in stored
