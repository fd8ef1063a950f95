import base64
import io
import json
import subprocess
import tarfile
import zipfile
from collections.abc import Iterator
from typing import Any

import pytest
from e2b import Sandbox, Secret

from harness import sh
from harness.forge import parse_record, record
from harness.hosts import Hosts
from harness.server import Box, Refused, Server
from harness.web import Site
from harness.world import ALIAS, NAME, OTHER, SECOND, World

VALUE = "v4lue-0f-the-s3cret"
ASK = 'curl -sS -H "X-Key: $TOKEN"'


@pytest.fixture
def site(server: Server, world: World) -> Iterator[Site]:
    """With the secret `token`, for one of its names."""
    world.site.requests.clear()
    server.cli("secret", "set", "token", "--host", NAME, input=f"\ufeff{VALUE}\r\n".encode())
    yield world.site
    for secret in server.call("GET", "secrets"):
        server.cli("secret", "rm", secret["name"])


def holder(server: Server, **fields: Any) -> Box:
    return server.create(network={"secrets": {"TOKEN": "token"}}, **fields)


def sent(box: Box, site: Site, host: str = NAME, options: str = "") -> str:
    box.out(f"{ASK} {options} https://{host}/hello")
    return site.requests[-1]["x-key"]


def test_value_goes_to_the_named_host_by_https_and_nowhere_else(server: Server, site: Site) -> None:
    box = Box(server, server.cli("create", "--secret", "token").stdout.decode().strip())
    held = box.out("echo $TOKEN")
    assert held == server.call("GET", "secrets/token")["placeholder"]
    assert sent(box, site) == VALUE
    assert [sent(box, site, host, "-k") for host in [OTHER, ALIAS, SECOND]] == [held] * 3
    # Those are not opened, so the team's authority does not vouch for them.
    assert box.run(f"curl -s https://{OTHER}/hello").code == 60
    assert sent(server.create(env={"TOKEN": f"x{held}"}), site, options="-k") == f"x{held}"

    site.requests.clear()
    for options in [f"-H 'Host: {OTHER}'", "-X TRACE", f"--request-target https://{OTHER}/hello"]:
        assert box.out(f"{ASK} {options} https://{NAME}/hello").startswith("hibernal: "), options
    # The test host's certificate does not have this name.
    server.cli("secret", "set", "token", "--host", "unproven.test", input=VALUE.encode())
    answer = box.out(f"{ASK} --resolve unproven.test:443:{SECOND} https://unproven.test/hello")
    assert "cannot reach unproven.test" in answer and site.requests == []


def test_curl_git_pip_and_node_work_unmodified(server: Server, world: World, site: Site) -> None:
    private = world.files / "private"
    (private / "simple/tiny").mkdir(parents=True)
    with zipfile.ZipFile(private / "simple/tiny/tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\n")
    sh(f"""cd {private}; git init -q work; cd work
        git -c user.name=a -c user.email=a@b commit -qm first --allow-empty
        git clone -q --bare . ../repo.git; git -C ../repo.git update-server-info""")
    box, place = holder(server), f"https://me:$TOKEN@{NAME}/private"
    node = (
        f"""fetch("https://{NAME}/hello?key=" + process.env.TOKEN).then(it => it.text()).then(console.log)"""
    )
    for script, field, expected in [
        (f"curl -fsS {place}/repo.git/HEAD", "login", f"me:{VALUE}"),
        (f"git clone -q {place}/repo.git && git -C repo log | grep first", "login", f"me:{VALUE}"),
        (
            f"pip download --isolated --disable-pip-version-check -i {place}/simple tiny",
            "login",
            f"me:{VALUE}",
        ),
        (f"node -e '{node}' | grep hello", "path", f"/hello?key={VALUE}"),
    ]:
        site.requests.clear()
        box.out(script)
        assert {request[field] for request in site.requests} == {expected}, script


def test_used_secret_is_in_no_disk_memory_image_export_or_log(server: Server, site: Site) -> None:
    box = holder(server)
    # It keeps all that it has sent and got, in memory and on the disk.
    client = f"""
import http.client, os, time
kept = [os.environ["TOKEN"]]
connection = http.client.HTTPSConnection("{NAME}")
connection.request("GET", "/hello", headers={{"X-Key": kept[0]}})
kept.append(connection.getresponse().read())
print(kept, dict(os.environ), file=open("kept", "w"), flush=True)
time.sleep(600)"""
    box.spawn('exec python -c "$CODE"', env={"CODE": client})
    box.out(
        f"until test -s kept; do sleep 0.02; done; curl -s --trace-ascii trace -u me:$TOKEN https://{NAME}/hello"
    )
    assert (site.requests[0]["x-key"], site.requests[1]["login"]) == (VALUE, f"me:{VALUE}")
    held = box.out("echo $TOKEN")
    box.snapshot()
    box.pause("hibernated")
    export = server.http.get(
        f"/api/sandboxes/{box.id}/export", params={"path": ["/home", "/etc", "/workspace"]}
    )

    def found_in(text: str, *places: object) -> bool:
        command = ["grep", "-rqaF", "--exclude-dir=root", "--exclude-dir=work", "-e", text, *map(str, places)]
        return subprocess.run(command).returncode == 0

    pool, forms = server.directory / "pool", [VALUE, base64.b64encode(f"me:{VALUE}".encode()).decode()]
    # The placeholder shows that each search looks in the right place.
    for place in [pool / "disks", pool / "snapshots", pool / "images"]:
        assert found_in(held, place) and not any(found_in(form, place) for form in forms), place
    with tarfile.open(fileobj=io.BytesIO(export.content)) as files:
        assert any(name.endswith("/trace") for name in files.getnames())
    assert held.encode() in export.content and not any(form.encode() in export.content for form in forms)
    assert not found_in(VALUE, server.log) and VALUE.encode() not in server.stored()
    views = [f"sandboxes/{box.id}/{it}" for it in ["network", "events", "commands"]]
    assert VALUE not in json.dumps(
        [server.call("GET", it) for it in [*views, "secrets", "teams/default/events"]]
    )


def test_rotation_reaches_sleepers_and_copies_and_removal_ends_it(server: Server, site: Site) -> None:
    box = holder(server)
    fork, worker = box.fork()[0], server.create(worker={"parent": box.id})
    heir = server.create(worker={"parent": box.id, "inherit_secrets": True})
    held = box.out("echo $TOKEN")
    box.pause("hibernated")
    server.cli("secret", "set", "token", input=b"second")
    assert [sent(it, site) for it in [box, fork, heir, heir.fork()[0]]] == ["second"] * 4
    # A snapshot's secret does not free a worker from its parent's policy.
    closed = server.create(network={"deny": ["*"]})
    assert not server.create(template=box.snapshot(), worker={"parent": closed.id}).info()["outbound"]
    assert worker.out("echo $TOKEN") == ""
    worker.out(f"TOKEN={held}; {ASK} -k https://{NAME}/hello")
    assert site.requests[-1]["x-key"] == held

    worker.pause()
    server.cli("network", worker.id, "--secret", "TOKEN=token")
    assert sent(worker, site) == "second"
    server.cli("secret", "rm", "token")
    assert sent(box, site, options="-k") == held


def test_unfit_secret_is_refused_by_cause(server: Server, site: Site) -> None:
    for name, value, problem in [
        ("a", b"two\nlines", "line break"),
        ("a", b"\n", "from 1 byte"),
        ("a", b"x" * 20_000, "16 KiB"),
        ("a", "value".encode("utf-16"), "not UTF-8"),
        ("sec_a", b"value", "does not start with"),
    ]:
        assert problem in server.cli("secret", "set", name, input=value, check=False).stderr.decode()
    server.cli("secret", "set", "homeless", input=b"value")
    with pytest.raises(Refused, match="names no host"):
        server.create(network={"secrets": {"A": "homeless"}})


def test_e2b_secrets_and_header_rules(server: Server, site: Site) -> None:
    made = Secret.create("Api", "first", metadata={"a": "b"})
    assert (made.name, made.secret_id[:4], Secret.update("api", VALUE).version) == ("api", "sec_", 2)
    assert Secret.get_info(made.secret_id).metadata == {"a": "b"} and not Secret.exists("other")
    pages = Secret.list(limit=1)
    assert [pages.next_items()[0].name for _ in range(2)] == ["api", "token"] and not pages.has_next

    def rule(**headers: str) -> Any:
        return [{"transform": {"headers": headers}}]

    rules = {
        "*.example.test": rule(Wide="yes"),
        NAME: rule(Authorization=f"Bearer {Secret.fill('api')}"),
        ALIAS: rule(Stolen=Secret.fill("token")),
    }
    sandbox = Sandbox.create(network={"rules": rules}, envs={"TOKEN": Secret.fill("token")})
    sandbox.commands.run(f"{ASK} -H 'Authorization: own' https://{NAME}/hello https://{OTHER}/hello")
    exact, wide = site.requests
    assert (exact["authorization"], exact["x-key"], "wide" in exact) == (f"Bearer {VALUE}", VALUE, False)
    assert (wide["authorization"], wide["wide"]) == ("own", "yes") and VALUE not in json.dumps(wide)
    assert "not for this host" in sandbox.commands.run(f"curl -s https://{ALIAS}/hello").stdout
    assert Secret.destroy("api") and not Secret.destroy("api")
    assert "does not exist" in sandbox.commands.run(f"curl -s https://{NAME}/hello").stdout

    body = {"name": "random", "value": "third", "randomizedPlaceholder": True}
    held = server.http.post("/secrets", json=body).json()["placeholder"]
    sandbox.update_network({"rules": {NAME: rule(Key=held)}})
    for header, expected in [(f"Key: {held}", "third"), ("Key: guess", None)]:
        sandbox.commands.run(f"curl -s -H '{header}' https://{NAME}/hello")
        assert site.requests[-1].get("key") == expected
    assert held not in server.http.get(f"/sandboxes/{sandbox.sandbox_id}").text


def test_encrypted_store_shows_nothing_and_needs_the_master_key(hosts: Hosts) -> None:
    first = hosts.first("--encrypt-store")
    first.cli("secret", "set", "its-name", "--host", NAME, input=VALUE.encode())
    box = first.create(metadata={"label": "a-telling-label"}, network={"secrets": {"TOKEN": "its-name"}})
    # Random bytes are stored as they are, so a plain store would show them.
    box.out("head -c 3000 /dev/urandom >noise")
    noise = box.read("noise")
    box.pause("archived")
    first.settle()
    stored = b"".join(hosts.bucket.read(key) for key in hosts.bucket.objects())
    assert not any(
        part in stored for part in [noise[:32], b"a-telling-label", b"its-name", b"\x28\xb5\x2f\xfd\x60"]
    )
    key = hosts.scratch / "master.key"
    key.write_text((first.directory / "master.key").read_text())
    first.destroy()

    second = hosts.empty()
    for extra in [[], ["--rehearse"]]:
        assert b"the store is encrypted" in second.cli("recover", *extra, check=False).stderr
    assert second.report("recover", "--rehearse", "--master-key", str(key))["problems"] == []
    second.cli("recover", "--master-key", str(key))
    box = second.adopt(box)
    assert box.read("noise") == noise and second.call("GET", "secrets/its-name")["hosts"] == [NAME]
    box.out("cp noise more; head -c 3000 /dev/urandom >>more")
    box.save()
    assert box.read("more")[-32:] not in b"".join(hosts.bucket.read(key) for key in hosts.bucket.objects())
    second.cli("verify")

    # Whoever can write to the bucket cannot turn it off, even for a server that lacks the flag.
    marker = max(it for it in hosts.bucket.objects("_generations") if it[-1].isdigit())
    hosts.bucket.write(marker, record(parse_record(hosts.bucket.read(marker)) | {"is_encrypted": False}))
    second.restart()
    assert "tampered with" in second.call("GET", "status")["store"]["problem"]

    plain = hosts.empty(store=f"{hosts.bucket.url}/plain")
    plain.settle()
    plain.restart("--encrypt-store")
    assert "begun without --encrypt-store" in plain.call("GET", "status")["store"]["problem"]
