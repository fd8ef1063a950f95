"""Choosing an isolation, what each refuses, and how its programs are confined."""

import json
import os
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest

from harness import BINARY, MIB, isolations, kernel, sh, until
from harness.hosts import Hosts
from harness.isolations import FLAGS, VM_KERNEL
from harness.server import Refused, Server

SMALL = ("--spares=0", "--default-cpus=1", "--default-memory=256MiB", "--default-disk=64MiB")
Start = Callable[..., Server]


def refusal(action: Callable[[], object]) -> str:
    with pytest.raises(Refused) as refused:
        action()
    assert refused.value.status in (400, 409)
    return str(refused.value)


def test_missing_program_or_kernel_is_named_with_its_package(another_server: Start, tmp_path: Path) -> None:
    (old := tmp_path / "runsc").write_text("#!/bin/sh\necho runsc version 0.0~20221219.0\n")
    old.chmod(0o755)
    server = another_server(*SMALL)
    for flags, isolation, advice in [
        (["--runsc=/missing"], "gvisor", "/missing is missing; install Debian's package runsc"),
        ([f"--runsc={old}"], "gvisor", "too old"),
        (["--qemu=/missing"], "microvm", "qemu-system-x86"),
        (["--vm-kernel=/missing"], "microvm", "linux-image-cloud-amd64"),
    ]:
        server.restart(*flags)
        assert advice in server.cli("create", f"--isolation={isolation}", check=False).stderr.decode()
    assert server.list() == []
    assert "container, gvisor and microvm" in refusal(
        lambda: server.create(metadata={"hibernal.isolation": "vm"})
    )


def test_sleeper_keeps_its_memory_while_its_program_is_missing(another_server: Start) -> None:
    server = another_server(*SMALL)
    server.restart(*FLAGS)
    box = server.create(isolation="gvisor")
    boot = box.boot_id()
    box.pause("hibernated")
    server.restart("--runsc=/missing")
    assert "install" in refusal(box.resume) and box.state()[0] == "hibernated"
    server.restart(*FLAGS)
    assert box.boot_id() == boot


def test_doctor_finds_what_works_by_booting_it(tmp_path: Path) -> None:
    def doctor(*flags: str) -> dict[str, tuple[bool, str]]:
        findings = json.loads(subprocess.check_output([BINARY, "doctor", "--json", *flags]))
        return {it["name"]: (it["ok"], it["detail"]) for it in findings}

    before, found = kernel.inventory(tmp_path), doctor(*FLAGS)
    assert found["gvisor"][0] and found["microvm"][0] and "emulated" in found["microvm"][1]
    (junk := tmp_path / "vmlinuz").write_bytes(os.urandom(MIB))
    assert not doctor(f"--vm-kernel={junk}", "--emulate-vms")["microvm"][0]
    # Nothing is emulated unasked.
    works, detail = doctor(f"--vm-kernel={VM_KERNEL}")["microvm"]
    assert "on KVM" in detail if works else "--emulate-vms" in detail
    until(lambda: kernel.inventory(tmp_path) == before)
    assert list(kernel.CGROUPS.glob("**/hibernal-doctor*")) == []


def test_minimum_holds_for_creates_wakes_workers_and_builds(another_server: Start, tmp_path: Path) -> None:
    server = another_server(*SMALL, *FLAGS)
    weak, strong = server.create(), server.create(isolation="gvisor")
    assert server.create(metadata={"hibernal.parent": strong.id}).info()["isolation"] == "gvisor"
    assert "parent's isolation" in refusal(
        lambda: server.create(metadata={"hibernal.parent": strong.id}, isolation="container")
    )
    weak.out("echo kept >/word")
    snapshot = weak.snapshot()

    server.restart("--min-isolation=gvisor")
    assert "requires the isolation gvisor" in refusal(lambda: weak.roll_back(snapshot))
    weak.pause()
    assert "requires the isolation gvisor" in refusal(lambda: server.create(isolation="container"))
    assert "requires the isolation gvisor" in refusal(weak.resume)
    for raised in [server.create(template=snapshot), *weak.fork()]:
        assert (raised.info()["isolation"], raised.out("cat /word"), raised.info()["recovery"]) == (
            "gvisor",
            "kept",
            None,
        )
    assert "no process can move" in refusal(lambda: weak.fork(memory=True))
    (tmp_path / "Dockerfile").write_text(
        "FROM base\nRUN dmesg >/log; mkdir -p /tmp; echo kept >/tmp/word; rm /bin/vi\n"
    )
    server.cli("template", "build", "built", str(tmp_path))
    assert "gVisor" in server.create(template="built").out("cat /log /tmp/word; test ! -e /bin/vi")

    server.restart("--min-isolation=microvm")
    done = server.cli("template", "build", "built", str(tmp_path), "--no-cache", check=False)
    assert b"import an image instead" in done.stderr


def test_what_an_isolation_cannot_do_is_refused_by_name(hosts: Hosts, tmp_path: Path) -> None:
    hosts.flags = (*hosts.flags, *FLAGS, *SMALL[1:])
    host = hosts.first()
    host.cli("volume", "create", "data")
    vm, gvisor = host.create(isolation="microvm"), host.create(isolation="gvisor")
    of_vm, of_gvisor = vm.snapshot(), gvisor.snapshot()
    sh(f"cd {tmp_path}; echo hello >file; tar -cf files.tar file")
    for arguments, phrase in [
        (["create", "--isolation=gvisor", "--volume=data:/data"], "gvisor cannot mount volumes"),
        (["create", "--isolation=microvm", "--volume=data:/data"], "microvm cannot mount volumes"),
        (["create", f"--template={of_gvisor}", "--docker"], "gvisor cannot run Docker"),
        (["create", "--isolation=microvm", "--leave-out=/cache"], "microvm cannot leave paths out"),
        (["create", "--isolation=microvm", "--memory=128MiB"], "microvm cannot have less memory"),
        (["create", f"--template={of_vm}", "--isolation=container"], "cannot use the disk of one with"),
        (["create", f"--template={of_vm}", "--memory=512MiB"], "microvm cannot change from"),
        (["rollback", vm.id, of_gvisor], "microvm cannot use the disk"),
        (["rollback", gvisor.id, of_vm], "gvisor cannot use the disk"),
        (["diff", vm.id], "microvm cannot show a diff"),
        (["export", vm.id, "-"], "microvm cannot be exported"),
        (["import", f"{tmp_path}/files.tar", f"--template={of_vm}"], "microvm cannot have an archive laid"),
        (["resize", vm.id, "--memory=512MiB"], "stop it first"),
        (["resize", vm.id, "--disk=32MiB"], "microvm cannot shrink its disk"),
    ]:
        assert phrase in host.cli(*arguments, check=False).stderr.decode(), arguments
    assert len(host.list()) == 2
    vm.pause("stopped")
    host.cli("resize", vm.id, "--memory=512MiB")
    assert int(vm.out("awk '/MemTotal/ { print $2 }' /proc/meminfo")) > 400 << 10

    gvisor.out("echo new >/play/new")
    assert host.cli("diff", gvisor.id).stdout.split() == [b"added", b"/play/new"]
    command = gvisor.spawn("exec 3>/gone; rm /gone; echo begun; until [ -e /go ]; do sleep 0.1; done")
    until(lambda: gvisor.output(command).stdout)
    with pytest.raises(Refused, match="holds a file open that was deleted"):
        gvisor.pause("hibernated")
    gvisor.write("/go", b"")
    assert gvisor.output(command, follow=True).code == 0


def test_programs_run_unprivileged_in_a_jail(another_server: Start) -> None:
    server = another_server(*SMALL, *FLAGS)
    vm, gvisor = server.create(isolation="microvm"), server.create(isolation="gvisor")
    for box in [vm, gvisor]:
        for pid, status in isolations.host_processes(box).items():
            assert int(status["Uid"].split()[0]) > 1 << 30 and status["NoNewPrivs"] == "1"
            for kind in ["user", "mnt", "pid", "net", "ipc"]:
                assert Path(f"/proc/{pid}/ns/{kind}").readlink() != Path(f"/proc/self/ns/{kind}").readlink()
            assert not any(Path(f"/proc/{pid}/root{path}").exists() for path in [server.directory, "/root"])
    ((pid, qemu),) = isolations.host_processes(vm).items()
    assert (int(qemu["CapEff"], 16), int(qemu["CapBnd"], 16), qemu["Seccomp"]) == (0, 0, "2")
    assert " ro," in next(
        it for it in Path(f"/proc/{pid}/mountinfo").read_text().splitlines() if " /usr " in it
    )


def test_vm_that_ignores_a_pause_stands_still_and_can_be_removed(another_server: Start) -> None:
    vm = another_server(*SMALL, *FLAGS).create(isolation="microvm")
    # Root can leave the cgroup that its guest freezes.
    command = vm.spawn("echo $$ >/sys/fs/cgroup/cgroup.procs; echo begun; while :; do :; done")
    until(lambda: vm.output(command).stdout)
    vm.pause()
    (pid,) = isolations.host_processes(vm)
    samples: list[list[str]] = []
    until(lambda: samples.append(Path(f"/proc/{pid}/stat").read_text().split()[13:15]) or len(samples) > 20)
    assert samples[0] == samples[-1]
    vm.remove()


def test_vm_that_hangs_can_be_paused_and_stopped_and_says_what_it_may_have_lost(
    another_server: Start,
) -> None:
    vm = another_server(*SMALL, *FLAGS).create(isolation="microvm")
    vm.out("echo kept >/word; sync")
    os.kill(*isolations.host_processes(vm), signal.SIGSTOP)
    vm.pause()
    vm.pause("stopped")
    assert (
        "last writes may be lost" in vm.call("GET", "events")[-1]["detail"] and vm.out("cat /word") == "kept"
    )


def test_vm_is_flushed_for_every_copy_of_its_disk(hosts: Hosts) -> None:
    hosts.flags = (*hosts.flags, *FLAGS, *SMALL[1:], "--default-isolation=microvm")
    vm, never = (first := hosts.first()).create(), "echo 0 >/proc/sys/vm/dirty_writeback_centisecs"

    def write(name: str) -> None:
        vm.out(f"{never}; mount -o remount,commit=9999 /; echo {name} >>/names")

    write("stop")
    vm.pause("stopped")
    write("snapshot")
    vm.pause()
    snapshot = vm.snapshot(memory=False)
    write("save")
    vm.save()
    second = hosts.replace(first)
    assert second.adopt(vm).out("cat /names").split() == ["stop", "snapshot", "save"]
    assert second.create(template=snapshot).out("cat /names").split() == ["stop", "snapshot"]


def test_create_takes_a_spare_of_its_size(another_server: Start) -> None:
    server = another_server(*SMALL[1:], *FLAGS, "--default-isolation=gvisor")
    server.restart()
    until(lambda: server.call("GET", "status")["spares"] == 2)
    waiting = kernel.sandboxes(server.owner)
    assert f"gvisor.{server.create().id}" in waiting
    larger = server.create(memory_bytes=512 * MIB)
    assert (
        f"gvisor.{larger.id}" not in waiting and larger.out("head -n 1 /proc/meminfo").split()[1] == "524288"
    )
