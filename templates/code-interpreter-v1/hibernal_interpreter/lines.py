"""Turns a kernel's messages into the lines that the SDKs read."""

import time
from typing import Any

Line = dict[str, Any]

FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "application/vnd.hibernal.columns+json": "data",
}


def output(stream: str, text: str) -> Line:
    return {"type": stream, "text": text, "timestamp": time.time_ns()}


def error(name: str, value: str, traceback: str = "") -> Line:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


def translate(kind: str, content: dict[str, Any]) -> Line | None:
    match kind:
        case "stream":
            return output(content["name"], content["text"])
        case "execute_input":
            return {"type": "number_of_executions", "execution_count": content["execution_count"]}
        case "execute_result" | "display_data" | "update_display_data":
            return _result(content["data"], is_main=kind == "execute_result")
        case "error":
            return error(content["ename"], content["evalue"], "\n".join(content["traceback"]))
    return None


def _result(bundle: dict[str, Any], is_main: bool) -> Line:
    line = {FORMATS[mime]: value for mime, value in bundle.items() if mime in FORMATS}
    if extra := {mime: value for mime, value in bundle.items() if mime not in FORMATS}:
        line["extra"] = extra
    # Clients expect a string's text without the quotes of its repr.
    text = line.get("text")
    if isinstance(text, str) and len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        line["text"] = text[1:-1]
    return {"type": "result", "is_main_result": is_main} | line
