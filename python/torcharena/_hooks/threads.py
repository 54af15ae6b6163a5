"""Carries limits, and the user's line, to the work that a block starts on other threads."""

import _thread
import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from multiprocessing.pool import ApplyResult, ThreadPool
from typing import Any

from .._loader.extension import native
from .wrapping import Function, wrap

# Nothing is imported at the first use, since a `fork` meanwhile would leave the module locked.
# Once the main thread has ended this cannot be imported, and no executor can exist either.
with contextlib.suppress(RuntimeError):
    import concurrent.futures.thread  # noqa: F401

# The limits, and the line that started the work.
_Legacy = tuple[object, native.Starter | None]
_NOTHING: _Legacy = None, None


def _legacy() -> _Legacy:
    return native.inheritance(), native.starter()


def cover_threads(variable: ContextVar[object]) -> None:
    """A thread inherits its starter's limits. A pool's thread runs each job under its sender's."""

    def run_under(legacy: _Legacy, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        token, starter = variable.set(legacy[0]), native.replace_starter(legacy[1])
        try:
            return function(*args, **kwargs)
        finally:
            native.replace_starter(starter)
            variable.reset(token)

    def covered(function: Function) -> Function:
        return functools.partial(run_under, _legacy(), function)

    def start_thread(start: Function, thread: threading.Thread) -> None:
        if (legacy := _legacy()) == _NOTHING or thread.ident is not None:
            start(thread)
            return
        own, run = {key: it for key, it in vars(thread).items() if key == "run"}, thread.run

        def restore() -> None:
            vars(thread).pop("run", None)
            vars(thread).update(own)

        def run_covered() -> None:
            restore()
            run_under(legacy, run)

        # From 3.14, `run` has a context of its own, so the variable cannot be set any earlier.
        vars(thread)["run"] = run_covered
        try:
            start(thread)
        except RuntimeError:
            restore()
            raise

    def start_bare_thread(start: Function, function: Function, /, *rest: Any) -> Any:
        return start(covered(function) if callable(function) else function, *rest)

    def send_job(send: Function, pool: object, /, func: Function, *args: Any, **kwargs: Any) -> Any:
        return send(pool, covered(func), *args, **kwargs)

    def make_pool(make: Function, /, *args: Any, **kwargs: Any) -> None:
        run_under(_NOTHING, make, *args, **kwargs)

    def make_result(
        make: Function, result: object, pool: object, /, *args: Any, **kwargs: Any
    ) -> None:
        make(result, pool, *args, **kwargs)
        for name in "_callback", "_error_callback":
            if callback := getattr(result, name):
                setattr(result, name, covered(callback))

    def list_jobs(make: Function, /, *args: Any) -> Iterator[object]:
        """One of the pool's threads reads the sender's iterable."""
        return iter(covered(make(*args).__next__), None)

    def make_job(make: Function, job: Any, /, *args: Any, **kwargs: Any) -> None:
        make(job, *args, **kwargs)
        job._torcharena_legacy = _legacy()

    def run_job(run: Function, job: object, /, *args: Any) -> Any:
        return run_under(getattr(job, "_torcharena_legacy", _NOTHING), run, job, *args)

    wrap(threading.Thread, "start", start_thread)
    wrap(_thread, "start_new_thread", start_bare_thread)
    for name in "apply_async", "_map_async", "imap", "imap_unordered":
        wrap(ThreadPool, name, send_job)
    wrap(ThreadPool, "__init__", make_pool)
    wrap(ThreadPool, "_guarded_task_generation", list_jobs)
    wrap(ApplyResult, "__init__", make_result)
    if executors := sys.modules.get("concurrent.futures.thread"):
        # Not `submit`, since a subclass may look at the function that it is given, or pickle it.
        wrap(executors._WorkItem, "__init__", make_job)
        wrap(executors._WorkItem, "run", run_job)
