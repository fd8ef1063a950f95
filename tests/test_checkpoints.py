"""The documents in which an agent notes its progress."""

import pytest

from harness import until
from harness.hosts import Hosts
from harness.server import Box, Refused, Server

INSIDE = "/dev/.hibernal/guest checkpoint"


def test_checkpoints_are_the_same_from_inside_and_outside(server: Server, box: Box) -> None:
    text = '\ufeff{"step": "größe"}\r\n\x00 no newline'
    server.cli("checkpoint", "put", box.id, "plan", "--version=2", input=text.encode())
    assert box.run("hibernal checkpoint get plan --accept 1,2").stdout.decode() == text
    box.out("hibernal checkpoint put empty --version=1 </dev/null")
    box.out("echo 3 | hibernal checkpoint put plan --version 3")
    box.pause("stopped")
    assert server.cli("checkpoint", "get", box.id, "plan", "--accept=2,3").stdout == b"3\n"
    assert box.out("hibernal checkpoint ls") == "empty 1\nplan 3"
    server.cli("checkpoint", "rm", box.id, "empty")
    assert [(it["name"], it["version"]) for it in box.call("GET", "checkpoints")] == [("plan", 3)]


def test_reader_is_refused_a_version_that_it_does_not_know_and_never_starts_empty(
    server: Server, box: Box
) -> None:
    def codes(name: str) -> set[int | None]:
        outside = server.cli("checkpoint", "get", box.id, name, "--accept=1", check=False)
        inside = box.run(f"hibernal checkpoint get {name} --accept 1")
        assert outside.stdout == inside.stdout == b"" and outside.stderr == inside.stderr
        return {outside.returncode, inside.code}

    box.call("PUT", "checkpoints/plan", params={"version": 2}, content="newer")
    with pytest.raises(Refused, match=r"unknown_version: .*has version 2, .* only \[1, 3\]"):
        box.call("GET", "checkpoints/plan", params={"accept": "1,3"})
    with pytest.raises(Refused, match="name the versions"):
        box.call("GET", "checkpoints/plan")
    box.out(": >/.hibernal/checkpoints/cut", user="root")
    assert (codes("plan"), codes("cut"), codes("missing")) == ({1}, {1}, {3})


def test_unfit_checkpoint_is_refused_and_the_old_one_stays(server: Server, box: Box) -> None:
    box.call("PUT", "checkpoints/plan", params={"version": 1}, content=b"\1" * (256 << 10))
    box.out("hibernal checkpoint get plan --accept 1 | hibernal checkpoint put plan --version 1")
    for source, complaint in [("yes", b"at most 256 KiB"), (r"printf '\377\376{\0'", b"text in UTF-8")]:
        assert complaint in box.run(f"{source} | hibernal checkpoint put plan --version 2").stderr
        data = box.run(f"{source} | head -c 300000").stdout
        assert (
            complaint
            in server.cli("checkpoint", "put", box.id, "plan", "--version=2", input=data, check=False).stderr
        )
    assert b"name has up to" in box.run("hibernal checkpoint put ../../etc/passwd --version 1").stderr
    assert len(box.call("GET", "checkpoints/plan", params={"accept": 1})["document"]) == 256 << 10


def test_checkpoint_comes_back_with_the_files_that_were_written_before_it(hosts: Hosts) -> None:
    def progress(box: Box) -> tuple[int, int]:
        return int(box.out(f"{INSIDE} get step --accept 1")), int(box.out("ls /workspace | wc -l"))

    box = (host := hosts.first()).create(save_interval_seconds=3600)
    steps = f"for n in $(seq 999); do >/workspace/$n; echo $n | {INSIDE} put step --version 1; echo $n; done"
    command = box.spawn(steps)
    until(lambda: box.output(command).stdout)
    point = box.snapshot(memory=False)
    box.pause("hibernated")
    box.resume()
    count = len(box.output(command).stdout.split())
    acknowledged = int(until(lambda: box.output(command).stdout.split()[count + 3 :])[-1])
    step, files = progress(box := hosts.replace(host).adopt(box))
    assert acknowledged <= step <= files <= step + 1
    box.roll_back(point)
    step, files = progress(box)
    assert step < acknowledged and step <= files <= step + 1
