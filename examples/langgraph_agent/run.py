"""Takes the LangGraph agent one turn further, in a sandbox that sleeps between turns.

Usage: run.py NAME TURN [ANSWER]

A turn is a key, so repeating one gives its first result and never sends the answer twice.
"""

import sys
from pathlib import Path

from hibernal import Hibernal

HOME = "/workspace/agent"
INSTALL = "[ -d packages ] || { pip install --quiet -t new -r requirements.txt && mv new packages; }"


def main(name: str, turn: str, answer: str = "") -> None:
    sandbox = Hibernal().open(name)
    if recovery := sandbox.recovery():
        print(f"Recovered at {recovery.at:%c} ({recovery.reason})", file=sys.stderr)
    # Setting up is safe to repeat, and so needs no key.
    plain = sandbox.e2b()
    for file in ["agent.py", "requirements.txt"]:
        plain.files.write(f"{HOME}/{file}", Path(__file__).with_name(file).read_text())
    plain.commands.run(INSTALL, cwd=HOME, timeout=600)
    command = ["python", "agent.py", answer]
    print(sandbox.run(command, key=f"turn-{turn}", cwd=HOME, env={"PYTHONPATH": "packages"}).stdout, end="")


if __name__ == "__main__":
    main(*sys.argv[1:4])
