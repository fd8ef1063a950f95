"""OpenSandbox's API, through its Python SDK and its CLI."""

import io
import json
import os
import subprocess
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import e2b
import httpx
import pytest
from opensandbox import SandboxManagerSync, SandboxSync
from opensandbox.exceptions import SandboxApiException
from opensandbox.models import filesystem as fs
from opensandbox.models import sandboxes as models
from opensandbox.models.execd import Execution, RunCommandOpts
from opensandbox.models.templates import CreateTemplateRequest, TemplateFilter, TemplateReadiness

from harness import ROOT, until
from harness.images import PASSWORD, USER, Image, Registry, tar_of
from harness.server import Box, Server
from harness.world import NAME, OTHER, World

BACKGROUND = RunCommandOpts(background=True)
VALUE = "v4lue-0f-the-s3cret"


@pytest.fixture
def opened(server: Server) -> SandboxSync:
    return SandboxSync.create("base", env={"COLOUR": "red"}, metadata={"task": "a"})


def lines(execution: Execution) -> list[str]:
    return [line.text for line in execution.logs.stdout]


def out(sandbox: SandboxSync, command: str, **options: Any) -> str:
    execution = sandbox.commands.run(command, opts=RunCommandOpts(**options))
    assert execution.exit_code == 0, execution
    return "\n".join(lines(execution))


def url_of(endpoint: models.SandboxEndpoint, path: str) -> str:
    return f"http://{endpoint.endpoint}{path}"


def test_sandbox_and_its_processes_outlive_a_pause_and_the_server(
    server: Server, opened: SandboxSync
) -> None:
    box, info = Box(server, opened.id), opened.get_info()
    assert (info.status.state, info.metadata, info.image.image) == ("Running", {"task": "a"}, "base")
    assert info.entrypoint == ["tail", "-f", "/dev/null"]
    assert abs(info.expires_at - info.created_at - timedelta(minutes=10)) < timedelta(seconds=5)
    waiting = opened.commands.run(
        "mkfifo /tmp/go; echo one; read word </tmp/go; echo $word >&2", opts=BACKGROUND
    )
    first = until(lambda: (it := opened.commands.get_background_command_logs(waiting.id)).content and it)
    opened.pause()
    for call in [opened.pause, lambda: opened.commands.run("true")]:
        with pytest.raises(SandboxApiException) as refusal:
            call()
        assert refusal.value.status_code == 409
    box.pause("hibernated")
    server.restart()
    assert opened.get_info().status.state == "Paused" and not opened.is_healthy()

    again = SandboxSync.resume(opened.id)
    assert again.commands.get_command_status(waiting.id).running
    out(again, "echo $COLOUR >/tmp/go")
    until(lambda: again.commands.get_command_status(waiting.id).exit_code == 0)
    rest = again.commands.get_background_command_logs(waiting.id, first.cursor)
    assert (first.content, rest.content, rest.cursor) == ("one\n", "red\n", 8)
    assert again.patch_metadata({"task": None, "b": "c"}).metadata == {"b": "c"}
    assert again.renew(timedelta(hours=1)).expires_at > datetime.now(UTC) + timedelta(minutes=59)
    metrics = again.get_metrics()
    assert (metrics.cpu_count, metrics.memory_total_in_mib) == (1, 2048) and metrics.memory_used_in_mib > 0
    assert "hibernated" in again.get_diagnostic_events("all").content
    assert again.get_diagnostic_context().backend_type == "hibernal"
    again.kill()
    with pytest.raises(SandboxApiException, match="not found|removed"):
        again.get_info()


def test_sandbox_is_the_same_in_every_api(server: Server, opened: SandboxSync) -> None:
    opened.files.write_file("/workspace/a", "one")
    assert e2b.Sandbox.connect(opened.id).files.read("/workspace/a") == "one"
    assert Box(server, opened.id).out("cat a; echo $COLOUR", cwd="/workspace") == "onered"
    made = [server.create(name="native").id, e2b.Sandbox.create(metadata={"task": "a"}).sandbox_id]
    assert [out(SandboxSync.connect(id), "echo hello") for id in made] == ["hello"] * 2
    Box(server, made[1]).pause()

    def listed(**filter: Any) -> list[str]:
        found = SandboxManagerSync.create().list_sandbox_infos(models.SandboxFilter(**filter))
        return [info.id for info in found.sandbox_infos]

    assert listed(metadata={"task": "a"}) == [made[1], opened.id]
    assert (listed(states=["Paused"]), listed(states=["Failed"])) == ([made[1]], [])
    assert listed(page=2, page_size=2) == [opened.id]


def test_expiry_removes_even_a_paused_sandbox(server: Server, opened: SandboxSync) -> None:
    opened.pause()
    opened.renew(timedelta(seconds=1))
    until(lambda: Box(server, opened.id).state()[0] == "removed")
    assert SandboxSync.create("base", timeout=None).get_info().expires_at is None


def test_idle_sandbox_pauses_and_wakes_on_access(server: Server) -> None:
    policy = models.IdlePolicy(idle_timeout_seconds=30, on_idle="pause", wake_on_access=True)
    sandbox = SandboxSync.create("base", lifecycle=models.SandboxLifecycle(idle_policy=policy))
    assert (box := Box(server, sandbox.id)).info()["idle_seconds"] == 30
    box.call("PATCH", "", json={"idle_seconds": 1})
    until(lambda: sandbox.is_healthy() and sandbox.get_info().status.state == "Paused")
    assert out(sandbox, "echo awake") == "awake"


def test_commands_give_lines_codes_and_identities(opened: SandboxSync) -> None:
    done = opened.commands.run(
        r"printf 'a\n\n語\u2028b\r\nc'; echo bad >&2; exit 3", opts=RunCommandOpts(envs={"LANG": "C.UTF-8"})
    )
    assert lines(done) == ["a", "\n", "語\u2028b", "c"] and done.logs.stderr[0].text == "bad"
    assert (done.exit_code, done.error.name, done.complete) == (3, "CommandExecError", None)
    assert lines(opened.commands.run(["printf", "%s", "$a; b"])) == ["$a; b"]
    assert (
        out(opened, "echo $(id -u):$(id -g) $PWD", uid=65534, gid=7, working_directory="/tmp")
        == "65534:7 /tmp"
    )
    late = opened.commands.run("sleep 99", opts=RunCommandOpts(timeout=timedelta(milliseconds=50)))
    assert (late.exit_code, late.error.name) == (-1, "CommandTimeout")
    for value in ["it's $HOME", 'two\n"lines" \\']:
        opened.commands.set_env("SET", value)
        assert out(opened, 'echo "$SET"') == value
    sleeper = opened.commands.run("sleep 99", opts=BACKGROUND).id
    opened.commands.interrupt(sleeper)
    assert until(lambda: opened.commands.get_command_status(sleeper).exit_code) == 143
    once = ["echo x >>/tmp/n; wc -l </tmp/n"] * 2
    assert [out(opened, it, envs={"HIBERNAL_OP": "once"}) for it in once] == ["1", "1"]


def test_session_keeps_its_directory_and_exports(server: Server, opened: SandboxSync) -> None:
    run, session = opened.commands.run_in_session, opened.commands.create_session(working_directory="/tmp")
    assert run(session, "export A='b\n\"c'; mkdir 'd e'; cd 'd e'; exit 4").exit_code == 4
    Box(server, opened.id).pause("hibernated")
    opened = SandboxSync.resume(opened.id)
    assert lines(run(session, 'echo "$A $PWD"')) == ["b", '"c /tmp/d e']
    assert lines(run(session, "pwd", working_directory="/etc")) == ["/etc"]
    assert run(session, "trap 'echo bye' EXIT; export B=d; false").exit_code == 1
    assert lines(run(session, "echo $B")) == ["d"]
    assert out(opened, "echo x$A") == "x"
    opened.commands.delete_session(session)
    with pytest.raises(SandboxApiException):
        run(session, "true")


def test_files(opened: SandboxSync) -> None:
    files, odd, data = opened.files, '/tmp/a/語 "&#%.txt', os.urandom(3 << 20)
    files.write_files(
        [
            fs.WriteEntry(path=odd, data="1\n2 2\n3\n", mode=640, owner="nobody", group="nogroup"),
            fs.WriteEntry(path="/tmp/a/b/large", data=io.BytesIO(data)),
        ]
    )
    assert files.read_bytes("/tmp/a/b/large") == data
    assert files.read_bytes("/tmp/a/b/large", range_header="bytes=5-9") == data[5:10]
    assert files.read_file(odd, offset=2, limit=5) == "2 2\n3"
    change = fs.ContentReplaceEntry(path=odd, old_content="2", new_content="two")
    assert files.replace_contents_detailed([change])[0].replaced_count == 2
    info = files.get_file_info([odd])[odd]
    assert (info.mode, info.owner, info.group, info.size) == (640, "nobody", "nogroup", 12)
    assert [it.path for it in files.search(fs.SearchEntry(path="/tmp/a", pattern="*.txt"))] == [odd]
    files.create_directories([fs.WriteEntry(path="/tmp/a/c/d", mode=700)])
    files.move_files([fs.MoveEntry(src=odd, dest="/tmp/a/c/d/moved")])
    files.set_permissions([fs.SetPermissionEntry(path="/tmp/a/c/d/moved", mode=600, owner="root")])
    assert out(opened, "stat -c '%a %U' /tmp/a/c/d{,/moved}") == "700 root\n600 root"
    for harmful in [
        lambda: files.move_files([fs.MoveEntry(src="/tmp/a/b/large", dest="/tmp/a/c/d/moved")]),
        lambda: files.delete_files(["/tmp/a/c"]),
        lambda: files.write_file("/tmp/a/c/d/moved", "", mode=789),
        lambda: files.write_file("/tmp/a/c/d/moved", "", owner="missing"),
    ]:
        with pytest.raises(SandboxApiException):
            harmful()
    assert files.read_file("/tmp/a/c/d/moved") == "1\ntwo two\n3\n"
    files.delete_files(["/tmp/a/b/large", "/tmp/missing"])
    files.delete_directories(["/tmp/a/c"])
    assert [it.path for it in files.list_directory(fs.DirectoryListEntry(path="/tmp/a", depth=3))] == [
        "/tmp/a/b"
    ]
    with pytest.raises(SandboxApiException) as refusal:
        files.read_file(odd)
    assert refusal.value.status_code == 404


def test_entrypoint_serves_at_an_endpoint_that_may_be_private(server: Server) -> None:
    serve = ["python", "-um", "http.server", "-d", "/etc", "-b", "127.0.0.1", "8000"]
    public, private = (SandboxSync.create("base", entrypoint=serve, secure_access=it) for it in [False, True])
    for sandbox in [public, private]:
        Box(server, sandbox.id).await_port(8000)
    assert public.get_info().entrypoint == serve
    reader = server.with_key(server.call("POST", "keys", json={"role": "read_only"})["key"])
    assert all(
        "http.server" not in reader.http.get(f"/v1/sandboxes{it}").text for it in ["", f"/{public.id}"]
    )
    copy = SandboxSync.create(snapshot_id=public.create_snapshot().id)
    assert Box(server, copy.id).call("GET", "services") == []
    assert "root:" in httpx.get(url_of(public.get_endpoint(8000), "/passwd")).text
    assert "GET /passwd" in until(
        lambda: "GET" in (it := public.get_diagnostic_logs("container").content) and it
    )
    for endpoint in [private.get_endpoint(8000), private.get_signed_endpoint(8000, int(time.time()) + 60)]:
        assert httpx.get(url_of(endpoint, "/passwd")).status_code in [401, 403]
        assert httpx.get(url_of(endpoint, "/passwd"), headers=endpoint.headers).status_code == 200

    # Commands need their own token, of that very sandbox, also where every port is public.
    execd, sidecar = public.get_endpoint(44772), public.get_endpoint(18080)
    for headers in [{}, sidecar.headers, private.get_endpoint(44772).headers]:
        assert (
            httpx.post(url_of(execd, "/command"), json={"command": "id"}, headers=headers).status_code == 401
        )
    assert httpx.get(url_of(sidecar, "/policy"), headers=execd.headers).status_code == 401
    assert httpx.get(url_of(public.get_endpoint(44771), "/code/contexts")).status_code in [401, 403]
    Box(server, public.id).call("POST", "rotate")
    assert httpx.get(url_of(execd, "/ping"), headers=execd.headers).status_code == 401


def test_snapshots_and_volumes(server: Server, scratch: Path) -> None:
    (scratch / "shown/below").mkdir(parents=True, exist_ok=True)
    (scratch / "shown/below/marker").write_text("from the host")
    claim, host = models.PVC(claim_name="data", storage="1Gi"), models.Host(path=f"{scratch}/shown")
    volumes = [
        models.Volume(name="a", pvc=claim, mount_path="/data"),
        models.Volume(name="b", host=host, mount_path="/host", sub_path="below", read_only=True),
    ]
    first, manager = SandboxSync.create("base", volumes=volumes, env={"A": "b"}), SandboxManagerSync.create()
    assert (
        out(first, "mkdir /data/c; cp /host/marker /data/c; echo kept >/note; cat /data/c/*")
        == "from the host"
    )
    snapshot = first.create_snapshot("before")
    assert manager.get_snapshot(snapshot.id).status.state == "Ready"
    assert [it.id for it in manager.list_snapshots(models.SnapshotFilter(name="before")).snapshot_infos] == [
        snapshot.id
    ]
    first.kill()

    part = models.Volume(name="a", pvc=claim, mount_path="/part", sub_path="c", read_only=True)
    second = SandboxSync.create(snapshot_id=snapshot.id, volumes=[part])
    manager.delete_snapshot(snapshot.id)
    assert second.get_info().snapshot_id == snapshot.id
    assert (
        out(second, "echo $A; ls /data /host >&2; cat /note /part/marker; ! touch /part/a")
        == "b\nkept\nfrom the host"
    )
    with pytest.raises(SandboxApiException, match="/etc"):
        SandboxSync.create(
            "base", volumes=[models.Volume(name="a", host=models.Host(path="/etc"), mount_path="/a")]
        )
    assert [it["id"] for it in server.list()] == [second.id]


def test_image_is_pulled_once_and_a_template_is_built(
    builder: Server, registry: Registry, tiny_root: Path
) -> None:
    image = Image([tar_of(tiny_root)], {"Env": ["A=b", "PATH=/bin"], "WorkingDir": "/bin"})
    spec = models.SandboxImageSpec(
        registry.push("app", image), auth=models.SandboxImageAuth(username=USER, password=PASSWORD)
    )
    with pytest.raises(SandboxApiException, match="wants credentials"):
        SandboxSync.create(spec.image)
    for _ in range(2):
        assert out(sandbox := SandboxSync.create(spec), "echo $A $PWD $(id -u)") == "b /bin 0"
    assert sandbox.get_info().image.image == spec.image and registry.downloads(image.blobs()[0]) == 1

    manager = SandboxManagerSync.create()
    request = CreateTemplateRequest(
        image="base",
        publish="s3://unused/place",
        entrypoint=["sh", "-c", "echo $WORD >/tmp/word; exec python -m http.server -d /tmp 8000"],
        env={"WORD": "it's $up"},
        metadata={"kind": "web"},
        readiness=TemplateReadiness(probe="tcp://127.0.0.1:8000"),
    )
    id = manager.create_template(request).template_id
    status = until(lambda: (it := manager.get_template(id).status).phase in ["Succeeded", "Failed"] and it)
    assert status.phase == "Succeeded", status
    found = manager.list_templates(TemplateFilter(metadata={"kind": "web"})).template_infos
    assert [(it.template_id, it.image) for it in found] == [(id, "base")]
    sandbox = SandboxSync.create_from_template(id, timeout=timedelta(minutes=5))
    assert out(sandbox, "curl -s localhost:8000/word") == "it's $up"
    assert sandbox.get_egress_policy().default_action == "allow"
    manager.delete_template(id)
    with pytest.raises(SandboxApiException, match="not found"):
        manager.get_template(id)


def test_policy_and_vault_are_enforced_outside(server: Server, world: World) -> None:
    allow = models.NetworkRule(action="allow", target=NAME)
    sandbox = SandboxSync.create(
        "base",
        network_policy=models.NetworkPolicy(egress=[allow]),
        credential_proxy=models.CredentialProxyConfig(enabled=True),
    )

    def reaches(host: str) -> bool:
        return sandbox.commands.run(f"curl -sf -m 5 http://{host}/hello").exit_code == 0

    def sent(path: str) -> dict[str, str]:
        out(sandbox, f"curl -sS --path-as-is 'https://{NAME}{path}'")
        return world.site.requests[-1]

    assert (reaches(NAME), reaches(OTHER)) == (True, False)
    sandbox.patch_egress_rules([models.NetworkRule(action="allow", target=OTHER)])
    assert [it.target for it in sandbox.get_egress_policy().egress] == [OTHER, NAME] and reaches(OTHER)
    sandbox.delete_egress_rules([OTHER])
    assert not reaches(OTHER)

    vault, match = sandbox.credential_vault, {"hosts": [NAME], "paths": ["/api/*"]}
    in_query = [{"credential": "token", "placeholder": "__KEY__", "in": ["query"]}]
    binding = {
        "name": "api",
        "match": match,
        "auth": {"type": "bearer", "credential": "token", "substitutions": in_query},
    }
    state = vault.create(credentials=[{"name": "token", "source": {"value": VALUE}}], bindings=[binding])
    seen = sent("/api/a?key=__KEY__")
    assert (seen["authorization"], seen["path"]) == (f"Bearer {VALUE}", f"/api/a?key={VALUE}")
    assert all("authorization" not in sent(path) for path in ["/hello", "/api/../hello"])
    assert VALUE not in f"{vault.get()} {vault.list_bindings()} {vault.get_credential('token')}"
    assert VALUE not in f"{Box(server, sandbox.id).info()} {out(sandbox, 'env')}"

    new = {"replace": [{"name": "token", "source": {"value": "the second value"}}]}
    vault.patch(expected_revision=state.revision, credentials=new)
    for bad in [
        {"expected_revision": state.revision, "credentials": new},
        {"credentials": {"delete": ["token"]}},
    ]:
        with pytest.raises(SandboxApiException):
            vault.patch(**bad)
    server.restart()
    assert sent("/api/a")["authorization"] == "Bearer the second value"
    vault.delete()
    out(sandbox, f"curl -sk https://{NAME}/api/a")
    assert "authorization" not in world.site.requests[-1]


def test_bad_input_is_refused_by_name_in_the_apis_shape(server: Server, opened: SandboxSync) -> None:
    base, volume, execd = (
        {"image": {"uri": "base"}},
        {"name": "a", "mountPath": "/a"},
        f"sandboxes/{opened.id}/proxy/44772",
    )
    creates = {
        "exactly one": {"snapshotId": "a"},
        "timeout": {"timeout": "soon"},
        "resourceLimits.gpu": {"resourceLimits": {"gpu": "1"}},
        "resourceLimits.memory": {"resourceLimits": {"memory": "much"}},
        "resourceRequests": {"resourceRequests": {"cpu": "1"}},
        "windows": {"platform": {"os": "windows", "arch": "amd64"}},
        "poolRef": {"extensions": {"poolRef": "a"}},
        "preStart": {"lifecycle": {"preStart": {"command": ["a"]}}},
        "activeProbe": {"lifecycle": {"idlePolicy": {"activeProbe": {"port": 1}}}},
        "ossfs": {"volumes": [volume | {"ossfs": {"bucket": "a"}}]},
        "storageClass": {"volumes": [volume | {"pvc": {"claimName": "a", "storageClass": "b"}}]},
        "..": {"volumes": [volume | {"pvc": {"claimName": "a"}, "subPath": "../b"}]},
        "a b": {"networkPolicy": {"egress": [{"action": "allow", "target": "a b"}]}},
    }
    for named, path, body, status in [
        *((named, "sandboxes", base | body, 400) for named, body in creates.items()),
        ("JSON object", "sandboxes", [], 400),
        ("future", f"sandboxes/{opened.id}/renew-expiration", {"expiresAt": "2001-01-01T00:00:00Z"}, 400),
        ("not paused", f"sandboxes/{opened.id}/resume", None, 409),
        ("missing", "sandboxes/missing/pause", None, 404),
        ("route", "nothing", None, 404),
        ("command", f"{execd}/command", {}, 400),
        ("/missing", f"{execd}/command", {"command": "true", "cwd": "/missing"}, 400),
        ("variable", f"{execd}/command", {"command": "true", "cwd": "$HOME/a"}, 400),
        ("isolated", f"{execd}/v1/isolated/session", {}, 501),
    ]:
        answer = server.http.post(f"/v1/{path}", json=body, headers={"X-Request-ID": "mine"})
        assert (answer.status_code, set(answer.json())) == (status, {"code", "message"}), answer.text
        assert named in answer.json()["message"] and answer.headers["X-Request-ID"] == "mine", answer.text
    assert len(server.list()) == 1 and server.call("GET", "volumes") == []
    assert server.http.post("/v1/sandboxes", json=base | {"newerField": 1}).status_code == 202
    for headers, code in [({}, "MISSING_API_KEY"), ({"OPEN-SANDBOX-API-KEY": "a"}, "INVALID_API_KEY")]:
        assert httpx.get(f"{server.url}/v1/sandboxes", headers=headers).json()["code"] == code


def test_osb(server: Server, tmp_path: Path) -> None:
    program, env = ROOT / "target/osb", os.environ | {"HOME": str(tmp_path)}

    def osb(*arguments: str) -> str:
        done = subprocess.run([program, *arguments], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done
        return done.stdout

    id = json.loads(osb("sandbox", "create", "-i", "base", "-e", "A=b", "--output=json"))["id"]
    osb("file", "write", id, "/tmp/a", "-c", "one")
    assert osb("command", "run", id, "--", "sh", "-c", "cat /tmp/a; echo $A; echo; seq 2") == "oneb\n\n1\n2\n"
    assert id in osb("sandbox", "list", "--output=json")
    assert "created" in osb("devops", "summary", id)
    command = [program, "sandbox", "metrics", id, "--watch", "--output=json"]
    with subprocess.Popen(
        command, env=env | {"PYTHONUNBUFFERED": "1"}, stdout=subprocess.PIPE, text=True
    ) as watch:
        assert any("cpu_count" in line for line in watch.stdout)
        watch.kill()
    osb("sandbox", "kill", id)
    assert server.list() == []
