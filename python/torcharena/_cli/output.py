"""The settings of `torcharena run`, and where its reports go. No failure reaches the program."""

import contextlib
import os
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:
    from .._report.report import Report

USAGE_EXIT_CODE = 2
PYTHON_SUFFIXES = (".py", ".pyw", ".pyi", ".pyc", ".pyz", ".ipynb")


class Settings(TypedDict):
    """The options, checked. Paths are absolute, since the program may change folder."""

    file: str
    json: str | None
    html: str | None
    every: float | None
    limit: str | dict[str, str] | None
    fail_on_leak: bool
    stacks: bool
    suppress: list[str]
    memory: int | None
    # The address of its inbox, and the version of torcharena that reads it.
    supervisor: str
    version: str


def say(text: str) -> None:
    """Writes a line to the real stderr, if there still is one."""
    stream = sys.__stderr__
    if stream is None:
        return
    with contextlib.suppress(OSError, ValueError):
        stream.flush()
        # Text that was stuck in the stream's own buffer would change the exit code.
        with open(stream.fileno(), "wb", closefd=False) as raw:
            raw.write(f"{text}\n".encode(stream.encoding, "backslashreplace"))


def checked_files(json: str | None, html: str | None, script: str) -> tuple[str | None, str | None]:
    """Resolves and checks them now: the program may change folder, and may run for days."""
    first, second = _checked("--json", json, script), _checked("--html", html, script)
    if first and first == second and not is_stream(first):
        raise ValueError(f"--json and --html both name {json}")
    return str(first) if first else None, str(second) if second else None


def write_files(report: "Report", settings: Settings) -> None:
    for name, render in ((settings["json"], report.to_json), (settings["html"], report.to_html)):
        if name is None:
            continue
        path = Path(name)
        if report.rank is not None and not is_stream(path):
            path = path.with_stem(f"{path.stem}.rank{report.rank}")
        try:
            _replace(path, render().encode())
        except OSError as error:
            say(f"torcharena: cannot write {path}: {error.strerror}")


def _checked(flag: str, name: str | None, script: str) -> Path | None:
    if name is None:
        return None
    path = Path(name).absolute()
    if _is_python(path) or os.path.realpath(script) == os.path.realpath(path):
        raise ValueError(
            f"{flag} {name} would put the report in a Python file. "
            f"Name the report's own file first: {flag} report.{flag[2:]} {name}"
        )
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"cannot write a report to {name}")
    return path


def _is_python(path: Path) -> bool:
    if any(Path(it).suffix.lower() in PYTHON_SUFFIXES for it in (path, os.path.realpath(path))):
        return True
    if is_stream(path) or not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        start = file.readline(256)
    return start.startswith(b"#!") and b"python" in start


def is_stream(path: Path) -> bool:
    """Such as a pipe, or `/dev/stdout` even where that leads to a file."""
    is_descriptor = str(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return is_descriptor or (path.exists() and not path.is_file())


def _replace(path: Path, content: bytes) -> None:
    """A reader finds the old report or the new one, and never a part, wherever that can be done."""
    target = Path(os.path.realpath(path))
    if is_stream(path) or os.path.ismount(target) or not os.access(target.parent, os.W_OK):
        with path.open("ab" if is_stream(path) else "wb") as file:
            file.write(content)
        return
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
