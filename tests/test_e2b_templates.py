"""Templates through E2B's SDK."""

from pathlib import Path

import httpx
import pytest
from e2b import (
    BuildException,
    LogEntry,
    Sandbox,
    SandboxException,
    Template,
    TemplateException,
    TemplateNotFoundException,
    wait_for_port,
)

from harness import sh, until
from harness.images import PASSWORD, USER, Image, Registry, member, tar, tar_of
from harness.server import Server


def test_build_copies_runs_and_yields_sandboxes_that_are_up(builder: Server, tmp_path: Path) -> None:
    sh(f"cd {tmp_path}; mkdir -p site/css; echo page >site/index.html; touch site/css/a.css site/skip.log")
    template = (
        Template(file_context_path=tmp_path, file_ignore_patterns=["**/*.log"])
        .from_base_image()
        .set_envs({"WORD": "it's", "PATH": "/opt:$PATH"})
        .copy("site/**", "site")
        .copy("site/index.html", "/etc/page", user="root", mode=0o600)
        .run_cmd('echo "$WORD $(whoami) ${PATH%%:*}" | tee site/said')
        .run_cmd("whoami >/who", user="root")
        .set_workdir("/home/user/site")
        .set_start_cmd("echo $WORD >started; python -m http.server 8000", wait_for_port(8000))
    )
    logs: list[LogEntry] = []
    info = Template.build(template, "site", cpu_count=1, memory_mb=300, on_build_logs=logs.append)
    assert [log.message for log in logs].count("it's user /opt") == 1
    sandbox = Sandbox.create(info.template_id)
    page = httpx.get(f"{builder.url}/index.html", headers={"Host": sandbox.get_host(8000)})
    assert (page.text, sandbox.get_info().cpu_count, sandbox.get_info().memory_mb) == ("page\n", 1, 300)
    shown = sandbox.commands.run(
        "echo ${WORD:-unset} * css/* $(cat started /who; stat -c '%U %a' /etc/page css)"
    )
    assert shown.stdout == "unset css index.html said started css/a.css it's root root 600 user 755\n"

    logs.clear()
    Template.build(template, "site", cpu_count=1, memory_mb=300, on_build_logs=logs.append)
    messages = [log.message for log in logs]
    assert messages.count("cached") == 5 and sum("Skipping upload" in message for message in messages) == 2


def test_tags_lists_and_removal(builder: Server) -> None:
    def build(version: int, name: str, **options: list[str]) -> str:
        return Template.build(
            Template().from_template("base").run_cmd(f"echo {version} >v"), name, **options
        ).build_id

    def version(reference: str) -> str:
        return Sandbox.create(reference).files.read("v").strip()

    assert (Template.exists("base"), Template.exists("app")) == (True, False)
    first, second = build(1, "app:one"), build(2, "app", tags=["two", "default"])
    assert Template.assign_tags("app:one", "stable").build_id == first
    assert [version(name) for name in ["app", "app:stable", "team/app:two"]] == ["2", "1", "2"]
    Template.remove_tags("app", "one")
    assert {tag.tag: tag.build_id for tag in Template.get_tags("app")} == {
        "default": second,
        "stable": first,
        "two": second,
    }
    assert [build.build_id for build in Template.list_builds("app").next_items()] == [second, first]
    pages = Template.list(limit=1)
    assert [it.template_id for it in pages.next_items() + pages.next_items()] == ["app", "base"]
    assert Template.get_info("app").build_count == 2 and Template.exists("app")
    for target, tag in [("app:one", "x"), ("app", ":bad"), ("none", "x")]:
        with pytest.raises(TemplateException):
            Template.assign_tags(target, tag)
    assert (Template.delete("app"), Template.delete("app")) == (True, False)
    with pytest.raises(TemplateNotFoundException):
        Template.get_info("app")
    with pytest.raises(SandboxException, match="not found"):
        Sandbox.create("app")


def test_failure_points_at_its_step_and_a_background_build_can_be_polled(builder: Server) -> None:
    template = Template().from_base_image().run_cmd("sleep 0.5").run_cmd("echo why; exit 7")
    info = Template.build_in_background(template, "app")
    assert Template.get_build_status(info).status.value == "building"
    reason = until(lambda: Template.get_build_status(info).reason)
    assert reason.step == "2" and reason.message.endswith("code 7\n  why")
    count = len(Template.get_build_status(info).log_entries)
    assert [len(Template.get_build_status(info, offset).log_entries) for offset in [1, count]] == [
        count - 1,
        0,
    ]
    with pytest.raises(BuildException, match="aws"):
        Template.build(Template().from_aws_registry("a.example.test/b", "id", "key", "region"), "app")
    upload = builder.http.get("/templates/app/files/hash").json()["url"]
    assert httpx.put(upload.replace("hash=hash", "hash=other"), content=tar()).status_code == 401


def test_image_from_a_private_registry_gains_the_account_that_the_sdk_expects(
    builder: Server, registry: Registry, tiny_root: Path
) -> None:
    accounts = tar(
        member("etc/passwd", b"root:x:0:0::/root:/bin/sh\n"), member("etc/group"), member("home/.keep")
    )
    reference = registry.push("tiny", Image([tar_of(tiny_root), accounts], {"Env": ["FROM_IMAGE=yes"]}))
    Template.build(Template().from_image(reference, USER, PASSWORD).run_cmd("touch made"), "app")
    assert (
        Sandbox.create("app").commands.run("echo $FROM_IMAGE $(whoami) $PWD/*").stdout
        == "yes user /home/user/made\n"
    )
