"""The manual's examples, links and names of tests."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from textwrap import dedent

import pytest

from harness import BINARY, ROOT, sh
from harness.hosts import Host, Hosts
from harness.server import Box

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These pages set up servers or use other programs, as their own tests do. Their commands are only parsed.
PARSED = {"cluster", "docker", "drill", "install", "isolation", "operating", "security"}
# So are lines that never end, or need a registry, a cloud, a folder of the server or an unknown outcome.
NEEDS_MORE = re.compile(
    r"^make |…|python:3| serve | recover |s3://|/srv/|op settle|--follow|--start|--template SNAPSHOT"
)
# What a reader would fill in.
FILLED = {
    "[--from POINT]": "--from $SAVE",
    "g3-1772375400123": "$SAVE",
    "2026-03-01T14:30:00Z": "$(date --iso-8601=ns | tr , .)",
    "10min ago": "0s ago",
}


def fenced(page: Path, language: str) -> list[str]:
    return [dedent(it) for it in re.findall(rf"```{language}\n(.*?) *```", page.read_text(), re.DOTALL)]


def examples(page: Path) -> Iterator[list[str]]:
    for block in fenced(page, "sh"):
        block = block.replace("\\\n", "")
        for placeholder, value in FILLED.items():
            block = block.replace(placeholder, value)
        yield re.sub(r" \[([\w-].*?)\]", r" \1", block).splitlines()


def bash(lines: list[str], directory: Path, **variables: str) -> None:
    env = os.environ | variables | {"PATH": f"{BINARY.parent}:{os.environ['PATH']}"}
    command = ["bash", "-exo", "pipefail", "-c", "\n".join(lines)]
    done = subprocess.run(command, cwd=directory, env=env, input="", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_every_command_in_the_docs_has_only_flags_that_exist(tmp_path: Path) -> None:
    only_parse = """hibernal() {
        local words=(); for word; do [ "$word" = -- ] && break; words+=("$word"); done
        command hibernal "${words[@]}" --help
    }"""
    lines = [line for page in PAGES for block in examples(page) for line in block]
    commands = [line for line in lines if re.match(r"(\w+=\S+ )?hibernal ", line)]
    assert len(commands) > 50
    bash([only_parse, *commands], tmp_path, SAVE="save", id="work", worker="work")


@pytest.fixture
def host(hosts: Hosts, tmp_path: Path) -> Host:
    """In its sandboxes, the programs that would need the internet do nothing."""
    sh(f"""cd {tmp_path}; mkdir -p root/workspace/{{app,requests}}; tar -xf {hosts.root} -C root
        >root/workspace/report""")
    for program in ["pip", "gh", "git", "npm", "make", "curl"]:
        sh(f"install <(echo '#!/bin/sh') {tmp_path}/root/bin/{program}")
    hosts.root = tmp_path / "root"
    return hosts.first()


def test_python_examples_run(host: Host, tmp_path: Path) -> None:
    blocks = [block for page in PAGES for block in fenced(page, "python")]
    assert len(blocks) >= 4
    # One of them goes on with the sandbox of the README's, and another names an image in a registry.
    start = "from e2b import Sandbox; sandbox = Sandbox.create()\n"
    for block in blocks:
        (tmp_path / "example.py").write_text(
            start * ("import" not in block) + block.replace("python:3.12", "base")
        )
        bash([f"{sys.executable} example.py"], tmp_path, **host.env)


def test_shell_examples_run(host: Host, tmp_path: Path) -> None:
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "Dockerfile").write_text("FROM base\nRUN touch /built\n")
    bash(["tar -czf project.tgz Dockerfile", "hibernal volume create data"], tmp_path, **host.env)
    for block in (block for page in PAGES if page.stem not in PARSED for block in examples(page)):
        script, save = [line for line in block if not NEEDS_MORE.search(line)], ""
        if not re.search(r'--name work|"work"', text := "\n".join(script)):
            save = host.create(name="work").save()
        if "volume create data" in text:
            host.cli("volume", "rm", "data")
        bash(["gh() { echo token; }", *script], tmp_path, SAVE=save, **host.env)
        for found in host.list():
            Box(host, found["id"]).remove()


def test_links_lead_to_pages_and_headings_that_exist() -> None:
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            assert (target := page.parent / path if path else page).exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
                assert anchor in anchors, (page, path)


def test_tests_that_the_promises_name_exist() -> None:
    named = set(re.findall(r"\btest_\w+\b(?!\.py)", (ROOT / "docs/promises.md").read_text()))
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    assert named and named - set(re.findall(r"def (test_\w+)", sources)) == set()
