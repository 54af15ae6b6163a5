"""An arena around each step of a Lightning `Trainer`. It needs the `lightning` extra."""

import functools as _functools
import warnings as _warnings
from typing import Any as _Any
from typing import Unpack as _Unpack

import lightning.pytorch as _lightning

from . import _api, _errors
from ._integrations import steps as _steps

__all__ = ["ArenaCallback"]


class ArenaCallback(_lightning.Callback):
    """Runs each batch of training, validation, testing and prediction in an arena.

    Args:
        name: The arena's name, shown in errors and reports.
        log_peak: Sends each batch's peak to the trainer's loggers, as `train_peak_bytes_cpu`,
            `validate_peak_bytes_cuda0` and so on.
        **options: The other arguments of `arena`, except `profile`.
    """

    def __init__(
        self, name: str = "step", *, log_peak: bool = False, **options: _Unpack[_steps.ArenaOptions]
    ) -> None:
        self._steps = _steps.Steps(name, options)
        self._logs_peak = _steps.check_flag("log_peak", log_peak)
        self._step_number = 0

    def setup(self, trainer: _lightning.Trainer, pl_module: _Any, stage: str) -> None:
        if self._logs_peak and not trainer.loggers:
            _warn("log_peak=True has no effect, since the trainer has no logger.")
        for callback in getattr(trainer, "callbacks", ()):
            if isinstance(callback, _lightning.callbacks.BatchSizeFinder):
                self._limit_search(callback, "scale_batch_size")
            elif isinstance(callback, _lightning.callbacks.LearningRateFinder):
                self._limit_search(callback, "lr_find")

    def _limit_search(self, finder: _Any, method: str) -> None:
        """A finder takes the callbacks away while it searches, so the limit goes around it."""
        options = self._steps.options
        if options.get("limit") is not None or options.get("spill"):
            search = _functools.partial(getattr(type(finder), method), finder)
            setattr(finder, method, _functools.partial(_within, self._steps.name, options, search))

    def _begin(self, trainer: _lightning.Trainer, *args: _Any, **kwargs: _Any) -> None:
        self._step_number = trainer.global_step
        self._steps.begin()

    on_train_batch_start = on_validation_batch_start = _begin
    on_test_batch_start = on_predict_batch_start = _begin

    def _end(
        self,
        trainer: _lightning.Trainer,
        pl_module: _Any,
        outputs: _Any,
        batch: _Any,
        *args: _Any,
        **kwargs: _Any,
    ) -> None:
        if trainer.predicting:
            _api.keep(outputs)  # the trainer collects them for the caller
        if self._steps.releases_all:
            # Later hooks get the first two. The public way to the metrics would compute them.
            self._steps.spare([outputs, batch, trainer._results, vars(trainer._logger_connector)])
        peaks = self._steps.end()
        if self._logs_peak and trainer.state.stage and not trainer.sanity_checking:
            metrics = {f"{trainer.state.stage.value}_{key}": peak for key, peak in peaks.items()}
            for logger in trainer.loggers:
                logger.log_metrics(dict(metrics), step=self._step_number)

    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end

    def _abandon(self, *args: _Any, **kwargs: _Any) -> None:
        self._steps.end()

    # A module's `on_train_batch_start` can end the epoch, and then the batch has no end.
    on_train_epoch_end = teardown = _abandon

    def on_exception(self, trainer: _Any, pl_module: _Any, exception: BaseException) -> None:
        self._steps.end(exception)


def _within(name: str, options: _steps.ArenaOptions, search: _Any, *args: _Any) -> _Any:
    options = {**options, "release": "none", "free_graphs": False}
    with _api.arena(name, **options):
        return search(*args)


def _warn(text: str) -> None:
    _warnings.warn(text, _errors.ArenaWarning, stacklevel=2)
