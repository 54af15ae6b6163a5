"""An arena around each step of a transformers `Trainer`. It needs the `transformers` extra."""

import inspect as _inspect
from typing import Any as _Any

import transformers as _transformers

from ._integrations import steps as _steps

__all__ = ["ArenaCallback"]


class ArenaCallback(_transformers.TrainerCallback):
    """Runs each optimizer step, with all its accumulated batches, in an arena.

    It takes the arguments of `arena`.
    """

    def __init__(self, name: str = "step", **options: _Any) -> None:
        self._steps = _steps.Steps(name, options)

    def on_step_begin(self, *args: _Any, **kwargs: _Any) -> None:
        # Callbacks are not told of exceptions, so the arena is tied to the trainer's own loop.
        loop = _inspect.currentframe()
        while loop and loop.f_globals.get("__name__") != _transformers.Trainer.__module__:
            loop = loop.f_back
        self._steps.begin(loop)

    def _end(self, *args: _Any, **kwargs: _Any) -> None:
        self._steps.end()

    on_step_end = on_epoch_end = on_train_begin = on_train_end = _end
