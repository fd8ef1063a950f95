import subprocess
from pathlib import Path

import pytest

from harness.server import Server


@pytest.mark.parametrize("api", ["e2b", "opensandbox"])
def test_published_js_sdk(server: Server, api: str) -> None:
    command = ["node", "--test", "--test-reporter=tap", f"{api}.test.mjs"]
    done = subprocess.run(command, cwd=Path(__file__).parent / "js", capture_output=True, text=True)
    assert done.returncode == 0 and "# fail 0" in done.stdout, done.stdout + done.stderr
