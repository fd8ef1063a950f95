"""What Hibernal is for, with the published E2B SDK."""

import zipfile

import pytest
from e2b import Sandbox, SandboxState

from harness import sh
from harness.server import Server
from harness.world import NAME, World

WHEEL = {
    "greeting.py": "TEXT = 'hello from a dependency'\n",
    "greeting-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
    "greeting-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "greeting-1.0.dist-info/RECORD": "",
}


@pytest.fixture(scope="module", autouse=True)
def repository_and_package(world: World) -> None:
    sh(f"""
        cd {world.files}
        git init --quiet --initial-branch=main source
        echo 'print("original")' >source/app.py
        git -C source add app.py
        git -C source -c user.name=Test -c user.email=test@example.test commit --quiet --message=First
        git clone --quiet --bare source project.git
        git -C project.git update-server-info
        mkdir -p simple/greeting
    """)
    with zipfile.ZipFile(world.files / "simple/greeting/greeting-1.0-py3-none-any.whl", "w") as wheel:
        for name, text in WHEEL.items():
            wheel.writestr(name, text)


@pytest.mark.parametrize("outage", ["kill", "stop", "reboot"])
def test_work_is_as_it_was_left_after_a_pause_and_an_outage(server: Server, outage: str) -> None:
    sandbox = Sandbox.create(envs={"TASK": "fix the app"})
    sandbox.commands.run(f"git clone http://{NAME}/project.git /workspace/project")
    sandbox.files.write("/workspace/project/app.py", "import greeting\nprint(greeting.TEXT)\n")
    sandbox.commands.run(f"pip install --index-url http://{NAME}/simple --trusted-host {NAME} greeting")
    sandbox.commands.run("echo edited | sudo tee /etc/motd")
    waiting = sandbox.commands.run("read answer; echo got $answer", background=True, stdin=True, timeout=0)
    sandbox.pause()

    if outage == "reboot":
        server.reboot()
    else:
        server.kill() if outage == "kill" else server.stop()
        server.start()

    assert Sandbox.get_info(sandbox.sandbox_id).state == SandboxState.PAUSED
    again = Sandbox.connect(sandbox.sandbox_id)
    report = again.commands.run(
        "git status -s; python app.py; cat /etc/motd; echo $TASK", cwd="/workspace/project"
    )
    assert report.stdout == " M app.py\nhello from a dependency\nedited\nfix the app\n"
    if outage == "reboot":
        assert again.commands.list() == []
    else:
        handle = again.commands.connect(waiting.pid)
        again.commands.send_stdin(waiting.pid, "yes\n")
        assert handle.wait().stdout == "got yes\n"
