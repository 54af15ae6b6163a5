"""Keeps the cost of watching a job to a small share of its time."""

import contextlib
import time
from collections.abc import Iterator

from .._report.thresholds import FREE_SECONDS, MOST_SHARE


class Allowance:
    """Seconds of work, which are earned as time passes. Only so many can be saved up."""

    def __init__(self) -> None:
        self._seconds, self._counted = FREE_SECONDS, time.monotonic()

    @property
    def seconds(self) -> float:
        now = time.monotonic()
        self._seconds = min(self._seconds + (now - self._counted) * MOST_SHARE, FREE_SECONDS)
        self._counted = now
        return self._seconds

    @property
    def is_spent(self) -> bool:
        return self.seconds <= 0

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        began = time.thread_time()
        try:
            yield
        finally:
            self._seconds = self.seconds - (time.thread_time() - began)
