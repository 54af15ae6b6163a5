"""Passes a memory limit and a supervisor on to the job's Python processes, in their environment."""

import os

VARIABLE = "TORCHARENA_JOB"
# The settings of `torcharena run`.
SUPERVISOR = "TORCHARENA_SUPERVISOR"
# Python runs the `sitecustomize` in this folder, if it is on `PYTHONPATH`.
STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_startup")


def inherited() -> str | None:
    """The path of the job that this process is in, unless its first process has ended."""
    path = os.environ.get(VARIABLE, "")
    is_open = os.path.islink(path) and os.readlink(path).startswith("/memfd:torcharena")
    return path if is_open else None


def pass_on(job: os.PathLike[str] | None) -> None:
    """With `None`, it stops."""
    paths = os.environ.pop("PYTHONPATH", "").split(os.pathsep)
    is_needed = bool(job) or SUPERVISOR in os.environ
    paths = [STARTUP] * is_needed + [path for path in paths if path != STARTUP and paths != [""]]
    if paths:
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    os.environ.pop(VARIABLE, None)
    if job:
        os.environ[VARIABLE] = os.fspath(job)
