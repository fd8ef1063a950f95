"""Results that clients can read as values: a DataFrame's columns, and lists and dicts as JSON."""

import json
import math
from datetime import date
from typing import Any

from IPython.core.formatters import BaseFormatter

# A larger result still has its text and HTML, which are abridged.
_MAX_CELLS = 100_000
_MAX_JSON_BYTES = 1 << 20
_COLUMNS = "application/vnd.hibernal.columns+json"


def register(shell: Any) -> None:
    display = shell.display_formatter
    columns = BaseFormatter(parent=display, format_type=_COLUMNS, print_method="_repr_columns_")
    columns._return_type = dict
    # By name, so that a kernel need not import pandas. The module's name differs between its versions.
    for module in ("pandas", "pandas.core.frame"):
        columns.for_type_by_name(module, "DataFrame", _columns)
    display.formatters[_COLUMNS] = columns
    display.active_types = [*display.active_types, _COLUMNS]
    for kind in (dict, list):
        display.formatters["application/json"].for_type(kind, _json)


def _columns(frame: Any) -> dict[str, list[object]] | None:
    if frame.size > _MAX_CELLS:
        return None
    return {
        str(name): [
            None if missing else _plain(value) for value, missing in zip(cells, cells.isna(), strict=True)
        ]
        for name, cells in frame.items()
    }


def _plain(value: Any) -> object:
    if type(value).__module__ == "numpy" and value.ndim == 0:
        value = value.item()
    if isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return value.isoformat() if isinstance(value, date) else str(value)


def _json(value: dict[Any, Any] | list[Any]) -> object:
    if len(value) > _MAX_CELLS:
        return None
    try:
        text = json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        return None
    return json.loads(text) if len(text) <= _MAX_JSON_BYTES else None
