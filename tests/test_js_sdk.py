import subprocess
from pathlib import Path

from harness.server import Server


def test_published_js_sdk(server: Server) -> None:
    command = ["node", "--test", "--test-reporter=tap", "sdk.test.mjs"]
    done = subprocess.run(command, cwd=Path(__file__).parent / "js", capture_output=True, text=True)
    assert done.returncode == 0 and "# fail 0" in done.stdout, done.stdout + done.stderr
