"""The fields of a JSON report, and their types. Fields that are not listed are let through."""

import re
from dataclasses import dataclass
from typing import Any

VERSION = 1


@dataclass(frozen=True)
class _Word:
    """Text that decides where bytes are counted, so that another spelling would be misread."""

    pattern: str
    description: str


_DEVICE = _Word(r"[a-z][a-z0-9_]*(:[0-9]+)?", "a device such as cpu or cuda:0")
_KIND = _Word("leak|state|live", "leak, state or live")

# A name that ends in "?" may be missing, and the name "*" stands for every name.
# A pair of a shape and `None` may be null. An `int` is never negative.
_LINE = {"file": str, "line": int, "function": str, "source": str}
_ROW = {
    "device": _DEVICE,
    "bytes": int,
    "count?": int,
    "born": (_LINE, None),
    "module": (str, None),
    "role": str,
    "library_line?": (_LINE, None),
}
_GROUP = {
    "kind": _KIND,
    "device?": _DEVICE,
    "born": (_LINE, None),
    "holder": (str, None),
    **dict.fromkeys(["direct_bytes", "pinned_bytes", "count?", "pinned_count?"], int),
    "pinned_by?": (str, None),
    "pinned_born?": (_LINE, None),
    "bytes_per_pass?": (int, None),
    "graph_nodes?": int,
    "is_lower_bound?": bool,
    "stack?": [_LINE],
    "remedy?": (str, None),
}
_ARENA = {
    "line?": _LINE,
    "parent?": (_LINE, None),
    "name?": (str, None),
    **dict.fromkeys(["peak_bytes", "passes?", "born?", "released?", "kept?", "escaped?"], int),
}
_TOTALS = dict.fromkeys(
    ["count?", "direct_bytes?", "pinned_bytes?", "suppressed_groups?", "suppressed_bytes?"], int
)
_REPORT = {
    "title": str,
    "rank?": (int, None),
    "summary": {
        **_TOTALS,
        "resident_growth_bytes?": (int, None),
        "devices?": {"*": {**_TOTALS, "unseen_bytes?": int}},
    },
    "groups": [_GROUP],
    "arenas": [_ARENA],
    "timeline?": [{"seconds": float, "bytes": int}],
    "peak?": [_ROW],
    "before?": [_ROW],
    "job?": {"peak_bytes?": int, "parts?": {"*": int}},
    "spilled_bytes?": {"*": int},
}
_NAMES = {
    dict: "an object",
    list: "a list",
    str: "text",
    bool: "true or false",
    int: "a whole number",
    float: "a decimal number",
    type(None): "null",
}


def check(document: Any) -> None:
    """Raises `ValueError` with the cause, unless this is a report that we can read."""
    if not isinstance(document, dict) or not {"version", "groups"} & document.keys():
        raise ValueError("it is JSON, but not a report. Write one with torcharena run --json.")
    _check(document, {"version": int}, "")
    if (version := document["version"]) != VERSION:
        remedy = " Upgrade torcharena." if version > VERSION else ""
        raise ValueError(f"its version is {version}, and this torcharena reads {VERSION}.{remedy}")
    _check(document, _REPORT, "")


def _check(value: Any, shape: Any, place: str) -> None:
    if isinstance(shape, tuple):
        if value is None:
            return
        shape = shape[0]
    if isinstance(shape, _Word):
        _check(value, str, place)
        if not re.fullmatch(shape.pattern, value):
            raise ValueError(f"{place} is {value!r}, but must be {shape.description}.")
        return
    wanted = shape if isinstance(shape, type) else type(shape)
    # Other programs write 2.0 again as 2.
    if type(value) is not wanted and (type(value), wanted) != (int, float):
        raise ValueError(f"{place} is {_NAMES[type(value)]}, but must be {_NAMES[wanted]}.")
    if wanted is int and value < 0:
        raise ValueError(f"{place} is {value}, but cannot be negative.")
    if wanted is list:
        for index, item in enumerate(value):
            _check(item, shape[0], f"{place}[{index}]")
    if wanted is dict:
        _check_fields(value, shape, f"{place}." if place else "")


def _check_fields(value: dict[str, Any], shapes: dict[str, Any], prefix: str) -> None:
    for key, shape in shapes.items():
        for name in value if key == "*" else [key.removesuffix("?")]:
            if name in value:
                _check(value[name], shape, prefix + name)
            elif not key.endswith("?"):
                raise ValueError(f"it is not a whole report, since {prefix}{name} is missing.")
