"""A coding agent on the unmodified E2B SDK that can be killed at any moment and started again.

Usage: coding_agent.py TASK_NAME PULL_REQUEST_URL

It keeps no state of its own. Each step has a key, so on a second start the finished steps replay their
output and the agent arrives where it was. A real agent would ask a model for each step, and keep the answers
in a checkpoint.
"""

import shlex
import sys
import uuid

from e2b import Sandbox, SandboxException, SandboxQuery

REPOSITORY = "/workspace/project"
CLONE = f"""git init -q {REPOSITORY} && cd {REPOSITORY}
git config user.name Agent && git config user.email agent@example.test
echo 'def add(a, b): return a - b' >maths.py && git add . && git commit -qm 'Add maths'"""


def find_or_create(task: str) -> Sandbox:
    metadata = {"hibernal.name": task, "hibernal.idle": "5min"}
    if found := Sandbox.list(SandboxQuery(metadata=metadata)).next_items():
        return Sandbox.connect(found[0].sandbox_id)
    # With the key, even two agents that start together get one sandbox.
    key = str(uuid.uuid5(uuid.NAMESPACE_OID, task))
    return Sandbox.create(metadata=metadata, lifecycle={"on_timeout": "pause"}, idempotency_key=key)


def work(task: str, pull_requests: str) -> None:
    sandbox = find_or_create(task)

    def step(key: str, command: str, cwd: str = REPOSITORY) -> str:
        output = sandbox.commands.run(command, cwd=cwd, envs={"HIBERNAL_OP": key}, timeout=0).stdout.strip()
        print(f"{key}: {output}", flush=True)
        return output

    step("clone", CLONE, cwd="/workspace")
    if step("test", "python -B -c 'import maths; print(maths.add(2, 2))'") != "4":
        step("fix", "sed -i 's/a - b/a + b/' maths.py && git commit -qam 'Make add add'")
    commit = step("head", "git rev-parse HEAD")
    try:
        step("pull-request", f"curl -fsS -d commit={commit} {shlex.quote(pull_requests)}")
    except SandboxException as error:
        if "outcome of operation" not in str(error):
            raise
        raise SystemExit(
            f"A crash has hidden whether {commit} has a pull request. Look, and then run\n"
            f"  hibernal op settle {task} pull-request --ran (or --not-run)"
        ) from None


if __name__ == "__main__":
    work(*sys.argv[1:3])
