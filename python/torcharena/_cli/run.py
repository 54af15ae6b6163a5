"""`torcharena run`: checks its options, starts `python` on the program, and supervises it.

So the program is run and ended by the interpreter, as it always is. All that we add to it is
`_startup/sitecustomize.py`.
"""

import argparse
import contextlib
import importlib.machinery
import importlib.util
import marshal
import math
import os
import pkgutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

from .. import _job
from .._job import STARTUP
from .._loader import checks
from .output import USAGE_EXIT_CODE, Settings, checked_files, is_stream, say


def main(options: argparse.Namespace) -> int:
    try:
        settings = _settings(options)
        from .link import Inbox
        from .supervisor import Supervisor, relay

        folder, allowed = _memory(options.memory, options.spill_folder, settings)
        inbox = Inbox()
        settings["supervisor"] = inbox.address
        pid = _start(options.program, settings, folder, relay.HELD)
    except (ImportError, OSError, ValueError) as error:
        say(f"torcharena: {error}")
        return USAGE_EXIT_CODE
    _let_go_of_descriptors(settings, inbox.listener.fileno())
    return Supervisor(pid, options.program, inbox, settings, allowed).run()


def _settings(options: argparse.Namespace) -> Settings:
    """Checks all that can be checked without torch."""
    file = _file_of(options.program)
    checks.check_without_torch()
    if checks.setting() == "off":
        raise ValueError("TORCHARENA=off is set, so nothing can be watched")
    if sys.flags.no_site or os.pathsep in STARTUP:
        raise ValueError(f"run cannot work under python -S, nor from a folder with {os.pathsep!r}")
    json, html = checked_files(options.json, options.html, file)
    if options.every is not None and not 0 < options.every < float("inf"):
        raise ValueError(f"--every takes a number of seconds above zero, not {options.every:g}")
    if options.every and not (json or html):
        raise ValueError("--every rewrites the report's files, so it needs --json or --html")
    if not all(pattern.strip() for pattern in options.suppress):
        raise ValueError("--suppress has an empty pattern, which would hide every leak")
    return Settings(
        file=file,
        json=json,
        html=html,
        every=options.every,
        limit=_limit(options.limit),
        fail_on_leak=options.fail_on_leak,
        stacks=options.stacks,
        suppress=options.suppress,
        memory=None,
        supervisor="",
        version="",
    )


def _memory(size: str | None, folder: str | None, settings: Settings) -> tuple[Path | None, float]:
    """Sets the limit. Returns the folder, and the size at which the kernel would kill the job."""
    from .. import _native

    if size is None and folder is not None:
        raise ValueError("--spill-folder says where --memory moves tensors, so it needs that")
    settings["memory"], path = _native.memory_settings(size, folder)
    settings["version"] = _native.VERSION
    with contextlib.suppress(ValueError):  # /proc does not say
        if size is None:
            return path, _native.memory_settings("100%", None)[0] or math.inf
    return path, math.inf


def _start(
    program: list[str], settings: Settings, folder: Path | None, held: set[signal.Signals]
) -> int:
    """Returns the program's pid, with the `held` signals blocked in this process."""
    from .. import _native

    mask, supervisor = signal.pthread_sigmask(signal.SIG_BLOCK, held), os.getpid()
    # If it were ignored, the program's exit code would be lost.
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        return pid
    try:
        _native.die_with_parent()
        if os.getppid() == supervisor:
            if settings["memory"]:
                os.environ[_job.VARIABLE] = str(_native.prepare_job(settings["memory"], folder))
            signal.signal(signal.SIGCHLD, on_child)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            _become_python(program, settings)
    except OSError as error:
        say(f"torcharena: {error}")
    finally:
        os._exit(USAGE_EXIT_CODE)


def _let_go_of_descriptors(settings: Settings, own: int) -> None:
    """Whoever reads a pipe of the program's must see its end when the program closes it."""
    if any(name and is_stream(Path(name)) for name in (settings["json"], settings["html"])):
        return
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {2, own, nothing}:
        os.dup2(nothing, descriptor)


def _become_python(program: list[str], settings: Settings) -> NoReturn:
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if sys.flags.ignore_environment or not os.environ.get("PYTHONUNBUFFERED"):
        flags += ["-u"] * getattr(sys.__stdout__, "write_through", False)
    hidden, path = ["PYTHONPATH"], os.environ.get("PYTHONPATH")
    if sys.flags.ignore_environment:
        # These flags would have Python ignore our variable too, so it is given none of the others.
        flags = [it for it in flags if it not in ("-E", "-I")] + ["-s", "-P"] * sys.flags.isolated
        hidden, path = [name for name in os.environ if name.startswith("PYTHON")], None
    restored = {name: os.environ.pop(name) for name in hidden if name in os.environ}
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP, path]))
    os.environ[_job.SUPERVISOR] = marshal.dumps(dict[str, Any](settings)).hex()
    os.environ["TORCHARENA_RUN"] = marshal.dumps(restored).hex()
    os.execv(sys.executable, [sys.executable, *flags, *program])


def _limit(flags: list[str]) -> str | dict[str, str] | None:
    """What `arena` takes, from each `SIZE` or `DEVICE=SIZE`. A device's last one counts."""
    from .. import _native

    sizes = [flag for flag in flags if "=" not in flag]
    pairs = (flag.split("=", 1) for flag in flags if "=" in flag)
    named = {device.strip(): size for device, size in pairs}
    for limit in (*sizes, named):
        _native.parse_limit(limit)
    if not named:
        return sizes[-1] if sizes else None
    return {device: size for size in sizes for device in ("cpu", "cuda")} | named


def _file_of(program: list[str]) -> str:
    """The file that Python will run, as its code objects will name it."""
    match program:
        case [] | ["--" | "-m" | "-c"]:
            raise ValueError("name a script, a module with -m, or code with -c")
        case ["-", *_] | ["--", "-", *_]:
            return "<stdin>"
        case [flag, *_] if flag.startswith("-c"):
            return "<string>"
        case [flag, *rest] if flag.startswith("-m"):
            return _file_of_module(flag.removeprefix("-m") or rest[0])
    script = program[program[0] == "--"]
    path = os.path.join(os.getcwd(), script)
    if pkgutil.get_importer(path):
        return os.path.join(path, "__main__.py")
    os.stat(script)
    return path


def _file_of_module(module: str) -> str:
    """It is found without importing the packages around it."""
    sys.path[:0] = [] if sys.flags.safe_path else [os.getcwd()]
    name, *inner = [*module.split("."), "__main__"]
    try:
        spec = importlib.util.find_spec(name) if name else None
    except (ImportError, ValueError):
        spec = None
    finally:
        del sys.path[: not sys.flags.safe_path]
    for part in inner:
        if spec is None or spec.submodule_search_locations is None:
            break
        spec = importlib.machinery.PathFinder.find_spec(part, [*spec.submodule_search_locations])
    return spec.origin if spec and spec.origin else module
