"""Runs inside the sandbox: a graph that drafts a file, waits for a person, and publishes it.

Usage: agent.py [ANSWER]

Its SQLite database lies beside the files that it writes, and every save is one point in time. So the graph's
state and the files come back together, whatever happens to the host.
"""

import json
import sys
from pathlib import Path
from typing import Any, TypedDict

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

DRAFT, PUBLISHED = Path("draft.md"), Path("published.md")


class State(TypedDict, total=False):
    drafts: int
    answer: str


def draft(state: State) -> State:
    with DRAFT.open("a") as file:
        file.write("A model would write this.\n")
    return {"drafts": state.get("drafts", 0) + 1}


def review(state: State) -> State:
    return {"answer": interrupt(f"Publish draft {state['drafts']}?")}


def publish(state: State) -> State:
    PUBLISHED.write_text(DRAFT.read_text())
    return {}


def main(answer: str = "") -> None:
    builder = StateGraph(State).add_sequence([draft, review]).add_node(publish).add_edge(START, "draft")
    builder.add_conditional_edges("review", lambda state: "publish" if state["answer"] == "yes" else "draft")
    config: RunnableConfig = {"configurable": {"thread_id": "task"}}
    with SqliteSaver.from_conn_string("graph.db") as checkpointer:
        graph = builder.compile(checkpointer)
        before = graph.get_state(config)
        resume: Any = Command(resume=answer) if answer and before.interrupts else None
        graph.invoke(resume if before.values else {"drafts": 0}, config, durability="sync")
        after = graph.get_state(config)
    print(json.dumps({"question": after.interrupts[0].value if after.interrupts else None, **after.values}))


if __name__ == "__main__":
    main(*sys.argv[1:2])
