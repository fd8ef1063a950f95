"""A catalog in PostgreSQL: moving there, and a database that fails."""

import os
import shutil
import signal
import sqlite3
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from harness import BINARY, kernel, until
from harness.hosts import Hosts
from harness.postgres import Postgres, Relay, run
from harness.server import Refused, Server
from harness.web import Authority

Start = Callable[..., Server]


@pytest.fixture(scope="module")
def postgres(scratch: Path) -> Iterator[Postgres]:
    directory = Path(tempfile.mkdtemp(dir=scratch))
    chain, key = Authority(directory / "tls").issue("database", "127.0.0.1")
    postgres = Postgres(directory, "--ssl=on", f"--ssl_cert_file={chain}", f"--ssl_key_file={key}")
    yield postgres
    postgres.crash()
    shutil.rmtree(postgres.directory)


def refusal(directory: Path, *arguments: str) -> str:
    done = subprocess.run([BINARY, *arguments, f"--data-dir={directory}"], capture_output=True, timeout=60)
    assert done.returncode == 1 and b"hunter2" not in done.stderr, done
    return done.stderr.decode()


def serve(catalog: str) -> list[str]:
    return ["serve", "--listen=127.0.0.1:0", f"--catalog={catalog}"]


def test_move_keeps_every_row_and_every_process(postgres: Postgres, another_server: Start) -> None:
    server, url = another_server(), postgres.create()
    home = server.directory
    server.cli("volume", "create", "data")
    box, sleeper = server.create(name="work", metadata={"task": 'it\'s \\ ü "1"'}), server.create()
    waiting = box.spawn("until [ -e /go ]; do sleep 0.1; done; echo went")
    server.cli("exec", "work", "--op=once", "--", "sh", "-c", "echo ran >>/runs")
    box.snapshot(name="kept", memory=False)
    sleeper.spawn("sleep 1234")
    sleeper.pause("hibernated")
    assert "another server is using it" in refusal(home, "catalog", "move", url)
    server.kill()
    assert "hibernal catalog move" in refusal(home, *serve(url))
    assert "cannot connect to the database none on" in refusal(home, "catalog", "move", postgres.url("none"))
    assert "looks like postgres://" in refusal(home, "catalog", "move", url.replace("postgres", "mysql"))
    assert "takes only these" in refusal(home, *serve(f"{url}?sslpassword=hunter2"))
    assert "as %2F" in refusal(home, *serve(url.replace("hunter2", "12/hunter2")))

    # As if the first try had been killed before its last step.
    server.cli("catalog", "move", url, f"--data-dir={home}")
    (home / "catalog.serial").unlink()
    (home / "catalog.moved").rename(home / "catalog.db")
    assert (
        b"start the server with --catalog" in server.cli("catalog", "move", url, f"--data-dir={home}").stderr
    )
    with closing(sqlite3.connect(home / "catalog.moved")) as old:
        tables = {name for (name,) in old.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")}
        for table in tables - {"_sqlx_migrations", "writers"}:
            assert set(run(url, f"SELECT * FROM {table}")) == set(old.execute(f"SELECT * FROM {table}"))
    assert "name it with --catalog" in refusal(home, *serve(""))
    assert "is empty" in refusal(home, *serve(postgres.create()))
    assert "in PostgreSQL already" in refusal(home, "catalog", "move", url)
    assert "another server's catalog" in refusal(Path(tempfile.mkdtemp(dir=postgres.directory)), *serve(url))

    server.variables["HIBERNAL_CATALOG"] = f"{url}\r\n"
    server.start()
    server.cli("exec", "work", "--op=once", "--", "sh", "-c", "echo ran >>/runs")
    assert box.out("touch /go; cat /runs") == "ran" and box.output(waiting, follow=True).stdout == b"went\n"
    assert "sleep 1234" in sleeper.out("ps") and server.create(template="kept").out("cat /runs") == "ran"


def test_database_is_verified_over_tls(postgres: Postgres, another_server: Start, tmp_path: Path) -> None:
    url = postgres.create()
    assert "certificate" in refusal(tmp_path, *serve(f"{url}?sslmode=verify-full"))
    trust = f"sslmode=verify-full&sslrootcert={postgres.directory}/tls/authority.pem"
    assert another_server(f"--catalog={url}?{trust}&application_name=tls").create().out("echo hi") == "hi"
    kinds = "SELECT DISTINCT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid)"
    assert run(url, f"{kinds} WHERE application_name = 'tls'") == [(True,)]


def test_commands_go_on_while_the_database_is_away_and_nothing_is_lost(
    postgres: Postgres, another_server: Start
) -> None:
    server = another_server(f"--catalog={postgres.create()}")
    box, doomed = server.create(), server.create()
    waiting = box.spawn("until [ -e /go ]; do sleep 0.1; done; echo went; exit 3")
    idler, expiring = server.create(), server.create(timeout_seconds=600, on_deadline="remove")
    idler.call("PATCH", "", json={"idle_seconds": 2})
    expiring.call("PUT", "deadline", json={"timeout_seconds": 3})
    postgres.crash()
    try:
        until(lambda: "hibernal_catalog_up 0" in server.http.get("/metrics").text)
        keyed = ["exec", box.id, "--op=once", "--", "sh", "-c", "echo ran >>/runs"]
        assert b"away; try again" in server.cli(*keyed, check=False).stderr
        for work in [server.create, box.pause, box.snapshot, box.remove, server.list]:
            with pytest.raises(Refused, match="away; try again") as refused:
                work()
            assert refused.value.status == 503
        os.kill(*kernel.processes(server.owner, f"{doomed.id}/guest"), signal.SIGKILL)
        assert box.out("touch /go; sleep 3; ls /runs || echo none") == "none"
    finally:
        postgres.start()
    until(lambda: "hibernal_catalog_up 1" in server.http.get("/metrics").text)
    until(lambda: doomed.state() == ("stopped", "guest_died"))
    until(lambda: expiring.state() == ("frozen", "deadline_during_outage"))
    until(lambda: idler.state() == ("frozen", "idle"))
    server.cli(*keyed)
    assert box.out("cat /runs") == "ran"
    server.restart()
    assert (box.output(waiting).stdout, box.output(waiting).code) == (b"went\n", 3)
    log = server.log.read_text()
    assert " ERROR " not in log and "hunter2" not in log and log.count("database is back") == 1


@pytest.mark.parametrize("passes", [True, False])
def test_commit_whose_answer_is_lost_happens_once(
    postgres: Postgres, another_server: Start, passes: bool
) -> None:
    relay = Relay(postgres)
    server = another_server(f"--catalog={relay.url(postgres.create())}")
    relay.trigger, relay.passes = b'"created"', passes
    box = server.create()
    assert not relay.trigger and [it["id"] for it in server.list()] == [box.id]
    box.write("/file", b"before")
    point = box.snapshot(memory=False)
    box.write("/file", b"after")
    relay.trigger = b'"rolled_back"'
    box.roll_back(point)
    assert not relay.trigger
    server.restart()
    kinds = box.events()
    assert box.read("/file") == b"before" and (kinds.count("created"), kinds.count("rolled_back")) == (1, 1)


def test_outage_in_the_middle_of_a_wake_costs_no_memory(postgres: Postgres, another_server: Start) -> None:
    relay = Relay(postgres)
    server = another_server(f"--catalog={relay.url(postgres.create())}")
    (box := server.create()).spawn("sleep 1234")
    for stops in [False, True]:
        box.pause("hibernated")
        relay.trigger, relay.closes = b'"restored"', True
        with ThreadPoolExecutor() as pool:
            waking = pool.submit(box.resume)
            until(lambda: "hibernal_catalog_up 0" in server.http.get("/metrics").text)
            if stops:
                server.process.terminate()
                assert server.process.wait(60) == 1
            relay.is_closed = False
            if stops:
                server.start()
            else:
                waking.result()
        assert "sleep 1234" in box.out("ps") and box.info()["recovery"] is None


def test_outage_shows_in_the_lag_of_a_volume(postgres: Postgres, hosts: Hosts) -> None:
    host = hosts.first(f"--catalog={postgres.create()}")
    host.cli("volume", "create", "data")
    box = host.create(mounts=[{"path": "/data", "source": {"type": "volume", "name": "data"}}])
    box.out("echo 1 >/data/file")
    box.save()
    host.settle()
    postgres.crash()
    try:
        box.write("/data/file", b"2")
        until(lambda: box.info()["save_lag_seconds"] > 2)
    finally:
        postgres.start()
    until(lambda: box.info()["save_lag_seconds"] == 0)


def test_database_that_is_behind_or_ahead_of_the_data_directory_is_refused(
    postgres: Postgres, another_server: Start
) -> None:
    url = postgres.create()
    server = another_server(f"--catalog={url}")
    server.kill()
    backup = postgres.create(like=url)
    server.start()
    box = server.create()
    run(url, "UPDATE writers SET starts = starts + 1")
    with pytest.raises(Refused, match="another server has taken it over"):
        box.remove()
    server.kill()
    assert "has lost changes" in refusal(server.directory, *serve(backup))
    assert "another copy of this data directory" in refusal(server.directory, *serve(url))
    run(url, "UPDATE writers SET starts = starts - 1")
    server.start()
    assert box.out("echo here") == "here"
