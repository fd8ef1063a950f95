"""Creates, forks and snapshots that are retried."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox, SandboxException

from harness.hosts import Hosts
from harness.server import Box, Refused, Server


def test_retried_create_makes_one_sandbox(server: Server) -> None:
    def create(timeout: int = 300) -> str:
        return Sandbox.create(timeout=timeout, idempotency_key="task").sandbox_id

    with ThreadPoolExecutor(8) as threads:
        ids = set(threads.map(create, [300] * 8))
    server.restart()
    assert ids == {create()} == {sandbox["id"] for sandbox in server.list()}
    with pytest.raises(SandboxException, match="409.*used for another request"):
        create(timeout=60)
    Box(server, ids.pop()).remove(purge=True)
    with pytest.raises(SandboxException, match="has made a sandbox already.*purged"):
        create()


def test_retry_after_a_crash_or_a_lost_host_finds_what_was_made(hosts: Hosts) -> None:
    def made(*command: str) -> list[str]:
        return host.cli(*command).stdout.decode().split()

    host, create = hosts.first(), ["create", "--op=create", "--name=work"]
    requests = [
        create,
        ["fork", "work", "--count=3", "--op=fork"],
        ["snapshot", "work", "--name=s", "--op=snap"],
    ]
    results = []
    for request, step in zip(
        requests, ["create.recorded", "create.recorded", "snapshot.recorded"], strict=True
    ):
        host.restart(crash_at=step)
        assert host.cli(*request, check=False).returncode != 0
        host.process.wait(60)
        host.start()
        results.append(made(*request))
    host.settle()
    host = hosts.replace(host)
    assert [made(*request) for request in requests] == results
    assert len(host.list()) == 4 and len(host.call("GET", "snapshots")["snapshots"]) == 1


def test_key_is_tied_to_its_body_and_its_source_but_not_to_the_order_of_fields(
    server: Server, box: Box
) -> None:
    def post(path: str, body: str, key: str = "once") -> str:
        return str(server.call("POST", path, content=body, headers={"Idempotency-Key": key}))

    other, path = server.create(), f"sandboxes/{box.id}/snapshots"
    assert post(path, '{"memory": false, "name": "a"}') == post(path, '\ufeff{"name":"a","memory":false}\r\n')
    post(f"sandboxes/{box.id}/fork", '{"memory": false}')
    for path, body in [
        (f"sandboxes/{other.id}/snapshots", '{"memory": false, "name": "a"}'),
        (f"sandboxes/{other.id}/fork", '{"memory": false}'),
        (f"sandboxes/{box.id}/fork", '{"memory": false, "count": 2}'),
        ("sandboxes", "{}"),
    ]:
        with pytest.raises(Refused, match="used for another request"):
            post(path, body)
    with pytest.raises(Refused, match="from 1 to 255 bytes"):
        post("sandboxes", "{}", "k" * 256)


def test_server_that_has_not_recovered_yet_lets_no_client_start_over(hosts: Hosts) -> None:
    (old := hosts.first()).cli("create", "--op=task", "--name=work")
    old.settle()
    new = hosts.empty()
    for command in [["create", "--op=task"], ["info", "work"]]:
        assert b"may be in the store" in new.cli(*command, check=False).stderr
    new.cli("recover")
    assert b"was not found" in new.cli("info", "other", check=False).stderr
