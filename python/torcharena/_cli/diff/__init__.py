"""`torcharena diff`: compares two JSON reports. Nothing here imports torch."""

import contextlib
import sys
from typing import TextIO

from . import reading, text
from .threshold import Threshold

GROWTH_EXIT_CODE = 23
USAGE_EXIT_CODE = 2


def main(old_file: str, new_file: str, fail_over: str | None) -> int:
    try:
        threshold = None if fail_over is None else Threshold.parse(fail_over)
        old, new = reading.read(old_file), reading.read(new_file)
        _write(sys.stdout, text.render(old, new))
        if threshold is None:
            return 0
        exceeded = threshold.exceeded_on(old, new)
    except (OSError, ValueError) as error:
        _write(sys.stderr, [f"torcharena: {error}"])
        return USAGE_EXIT_CODE
    if exceeded:
        where = " and ".join(exceeded)
        _write(sys.stderr, [f"torcharena: the peak on {where} grew by more than {threshold.text}."])
        return GROWTH_EXIT_CODE
    _write(sys.stdout, ["", f"No peak grew by more than {threshold.text}."])
    return 0


def _write(stream: TextIO, lines: list[str]) -> None:
    # A name or a source line must not be able to drive the terminal.
    shown = ("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines)
    content = "".join(f"{line}\n" for line in shown).encode(stream.encoding, "backslashreplace")
    # A reader that has left, such as `head`, must not change the exit code.
    with contextlib.suppress(BrokenPipeError), open(stream.fileno(), "wb", closefd=False) as raw:
        raw.write(content)
