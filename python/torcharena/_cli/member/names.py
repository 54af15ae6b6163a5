"""What a report calls this process."""

import os
import sys

import torch

from ..._lines import rank


class Name:
    def __init__(self, is_main: bool, is_forked: bool) -> None:
        self._is_main = is_main
        is_helper = is_forked or "--multiprocessing-fork" in sys.orig_argv
        self._parents_rank = rank() if is_helper else None
        self._rank: int | None = None
        self.worker: int | None = None

    def refresh(self) -> None:
        """By its end, a process may have left its group or its loader."""
        if (number := rank()) not in (None, self._parents_rank):
            self._rank = number
        if worker := torch.utils.data.get_worker_info():
            self.worker = worker.id

    def __str__(self) -> str:
        if self._is_main:
            return "main"
        if self._rank is not None:
            return f"rank {self._rank}"
        parent = "" if self._parents_rank is None else f" of rank {self._parents_rank}"
        if self.worker is not None:
            return f"DataLoader worker {self.worker}{parent}"
        if is_from_multiprocessing():
            return f"{sys.modules['multiprocessing'].current_process().name}{parent}"
        return f"{os.path.basename(sys.argv[0]) if sys.argv else 'python'} {os.getpid()}{parent}"


def is_from_multiprocessing() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.parent_process())
