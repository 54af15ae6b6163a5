"""Lets a limited arena notice work that it hands to a thread pool, which inherits no context."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from .._loader.extension import native


def watch_executors() -> None:
    submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit

    @functools.wraps(submit)
    def submit_watched(
        self: ThreadPoolExecutor, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Future[Any]:
        # A subclass may look at the function, or pickle it.
        watchers = native.Watchers.find() if type(self) is ThreadPoolExecutor else None
        if watchers is None:
            return submit(self, fn, *args, **kwargs)

        def watched(*args: Any, **kwargs: Any) -> Any:
            with watchers:
                return fn(*args, **kwargs)

        return submit(self, watched, *args, **kwargs)

    ThreadPoolExecutor.submit = submit_watched  # type: ignore[method-assign, assignment]
