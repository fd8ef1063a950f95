"""schemathesis makes requests from the native API's own description, and checks the answers against it."""

import subprocess
from pathlib import Path

import pytest

from harness import ROOT
from harness.hosts import Hosts
from harness.server import KEY

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
ENDLESS = "/(stream|watch|exit)$"
# Each of these would take away what those before it need.
LAST = ["/quarantine$", "^/api/bulk/|^/api/teams/"]
SETTINGS = """
# A full host or pool is no fault.
[checks.not_a_server_error]
expected-statuses = ["2xx", "3xx", "4xx", "503", "507"]

# The first would remove the subject, and for the others it cannot make a tar.
[[operations]]
include-name = [
    "DELETE /api/sandboxes/{id}", "POST /api/imports", "PUT /api/build-files/{hash}",
    "PUT /api/sandboxes/{id}/archive", "PUT /api/templates/{name}",
]
enabled = false
"""


@pytest.mark.timeout(1800)
def test_no_request_gets_an_answer_that_the_description_does_not_allow(hosts: Hosts, tmp_path: Path) -> None:
    host = hosts.first("--max-running=20")
    box = host.create(name="subject")
    host.cli("team", "create", "subjects")
    names = {"id": box.id, "team": "subjects", "command": box.spawn("true"), "port": 8000}
    settings = "".join(f'"path.{name}" = "{value}"\n' for name, value in names.items())
    (tmp_path / "schemathesis.toml").write_text(f"[parameters]\n{settings}{SETTINGS}")
    command = [ROOT / "target/schemathesis", "run", f"{host.url}/api/openapi.json", f"--checks={CHECKS}"]
    command += [f"--header=Authorization: Bearer {KEY}", "--seed=1", "--no-shrink"]
    command += ["--phases=coverage,fuzzing", "--max-examples=25", "--request-timeout=60", "--no-color"]
    most = f"--exclude-path-regex={'|'.join([ENDLESS, *LAST])}"
    for part in [most, *(f"--include-path-regex={paths}" for paths in LAST)]:
        done = subprocess.run([*command, part], cwd=tmp_path, capture_output=True, text=True)
        print(done.stdout)
        assert done.returncode == 0, done.stderr
    host.purge_all()
    # It has removed the template too.
    host.cli("template", "import", "base", str(hosts.root))
    assert host.create().out("echo well") == "well"
