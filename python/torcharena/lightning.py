"""An arena around each step of a Lightning `Trainer`. It needs the `lightning` extra."""

from typing import Any as _Any

import lightning.pytorch as _lightning

from . import _api
from ._integrations import steps as _steps

__all__ = ["ArenaCallback"]


class ArenaCallback(_lightning.Callback):
    """Runs each batch of training, validation, testing and prediction in an arena.

    It takes the arguments of `arena`.
    """

    def __init__(self, name: str = "step", **options: _Any) -> None:
        self._steps = _steps.Steps(name, options)

    def _begin(self, *args: _Any, **kwargs: _Any) -> None:
        self._steps.begin()

    def _end(self, *args: _Any, **kwargs: _Any) -> None:
        self._steps.end()

    on_train_batch_start = on_validation_batch_start = _begin
    on_test_batch_start = on_predict_batch_start = _begin
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = _end
    # A module's `on_train_batch_start` can end the epoch, and then the batch has no end.
    on_train_epoch_end = teardown = _end

    def on_predict_batch_end(
        self, trainer: _Any, pl_module: _Any, outputs: _Any, *args: _Any, **kwargs: _Any
    ) -> None:
        _api.keep(outputs)  # the trainer collects them for the caller
        self._steps.end()

    def on_exception(self, trainer: _Any, pl_module: _Any, exception: BaseException) -> None:
        self._steps.end(exception)
