"""One test in two halves, between which the VM reboots."""

import os
from pathlib import Path

from harness.server import Box, Server

# For the state in which the reboot finds a sandbox: its state and reason afterwards.
OUTCOMES = {
    "hibernated": ("hibernated", "requested"),
    "running": ("stopped", "host_rebooted"),
    "frozen": ("stopped", "host_rebooted"),
    "stopped": ("stopped", "requested"),
}
SLEEPER = "sleep 100000"


def start_server() -> Server:
    server = Server(Path(os.environ["PREPARED_DATA"]))
    server.start()
    return server


def test_sandboxes_are_left_in_every_state() -> None:
    server = start_server()
    for state in OUTCOMES:
        box = server.create(name=state)
        box.write("uploaded", state.encode())
        box.out("head -c 1M /dev/urandom >written; sha256sum written >sum; sudo rm /etc/issue")
        box.spawn(f"exec {SLEEPER}")
        if state != "running":
            box.pause(state)
        assert box.state()[0] == state


def test_sandboxes_outlive_a_real_reboot() -> None:
    server = start_server()
    assert {found["name"]: (found["state"], found["reason"]) for found in server.list()} == OUTCOMES
    for name, (state, reason) in OUTCOMES.items():
        box = Box(server, name)
        assert box.read("uploaded") == name.encode()
        assert box.out("sha256sum --check sum && test ! -e /etc/issue") == "written: OK"
        assert (SLEEPER in box.out("ps -e -o args=")) == (state != "stopped")
        recovery = box.info()["recovery"]
        assert (recovery and recovery["reason"]) == (reason if reason == "host_rebooted" else None)
    assert server.create().out("echo new") == "new"
    server.close()
    assert " ERROR " not in server.log.read_text()
