"""An arena around each step of a transformers `Trainer`. It needs the `transformers` extra.

A callback is not told of an exception, nor of the start of an evaluation, and it sees a log only
after the trainer's loggers have. So importing this wraps the methods of `Trainer` for those three.
The wrappers do nothing for a trainer without the callback.
"""

import contextlib as _contextlib
import functools as _functools
import sys as _sys
from collections import Counter as _Counter
from collections.abc import Callable as _Callable
from collections.abc import Iterator as _Iterator
from types import FrameType as _FrameType
from typing import Any as _Any
from typing import Unpack as _Unpack

import torch as _torch
import transformers as _transformers

from . import _api, _errors
from ._integrations import steps as _steps

__all__ = ["ArenaCallback"]


class ArenaCallback(_transformers.TrainerCallback):
    """Runs each optimizer step, with all its accumulated batches, in an arena.

    Args:
        name: The arena's name, shown in errors and reports.
        evaluation: Whether each batch of evaluation and prediction runs in an arena too.
        log_peak: Adds the highest peak of a step since the last log to the trainer's logs, as
            `peak_bytes_cpu`, `eval_peak_bytes_cuda0` and so on.
        **options: The other arguments of `arena`, except `profile`.
    """

    def __init__(
        self,
        name: str = "step",
        *,
        evaluation: bool = True,
        log_peak: bool = False,
        **options: _Unpack[_steps.ArenaOptions],
    ) -> None:
        self._steps, self._batches = _steps.Steps(name, options), _steps.Steps(name, options)
        self._covers_evaluation = _steps.check_flag("evaluation", evaluation)
        self._logs_peak = _steps.check_flag("log_peak", log_peak)
        self._peaks, self._evaluation_peaks = _Counter[str](), _Counter[str]()
        self._is_evaluating = self._has_covered_batch = False

    def on_step_begin(self, *args: _Any, **kwargs: _Any) -> None:
        self._steps.begin()

    def on_step_end(self, *args: _Any, **kwargs: _Any) -> None:
        if self._steps.releases_all:
            self._steps.spare(_tensors_of_training_loop())
        self._peaks |= _Counter(self._steps.end())

    on_epoch_end = on_train_end = on_step_end

    def on_train_begin(self, *args: _Any, **kwargs: _Any) -> None:
        self._steps.end()
        self._peaks.clear()

    def on_prediction_step(self, *args: _Any, **kwargs: _Any) -> None:
        has_limit = self._batches.options.get("limit") is not None
        if has_limit and self._covers_evaluation and not self._has_covered_batch:
            raise _errors.ArenaError(
                "the callback's limit cannot cover this evaluation, which does not go through "
                "prediction_step() within evaluate(), predict() or evaluation_loop() of Trainer "
                "itself. Pass evaluation=False, and put `with arena(limit=...):` around it."
            )
        self._has_covered_batch = False

    def on_predict(
        self, args: _Any, state: _Any, control: _Any, metrics: dict[str, _Any], **kwargs: _Any
    ) -> None:
        self._add_peaks(metrics)

    @_contextlib.contextmanager
    def _training(self, trainer: _Any, *args: _Any, **kwargs: _Any) -> _Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._steps.end(error)
            raise

    @_contextlib.contextmanager
    def _evaluating(self, trainer: _Any, *args: _Any, **kwargs: _Any) -> _Iterator[None]:
        if self._is_evaluating or not self._covers_evaluation:
            yield
            return
        # It is replaced on the instance, since a subclass need not call the method of its base.
        plain, was_own = trainer.prediction_step, "prediction_step" in vars(trainer)
        trainer.prediction_step = _functools.partial(self._run_batch, plain)
        self._is_evaluating = True
        try:
            yield
        finally:
            self._is_evaluating = False
            del trainer.prediction_step
            if was_own:
                trainer.prediction_step = plain

    def _run_batch(self, step: _Callable[..., _Any], /, *args: _Any, **kwargs: _Any) -> _Any:
        self._has_covered_batch = True
        self._batches.begin()
        try:
            results = _api.keep(step(*args, **kwargs))  # the trainer collects them
        except BaseException as error:
            self._batches.end(error)
            raise
        self._batches.spare([args, kwargs])  # a step may add to its inputs
        self._evaluation_peaks |= _Counter(self._batches.end())
        return results

    @_contextlib.contextmanager
    def _logging(
        self, trainer: _Any, logs: dict[str, _Any], *args: _Any, **kwargs: _Any
    ) -> _Iterator[None]:
        self._add_peaks(logs)
        yield

    def _add_peaks(self, logs: dict[str, _Any]) -> None:
        is_evaluation = bool(self._evaluation_peaks)
        prefix, peaks = ("eval_", self._evaluation_peaks) if is_evaluation else ("", self._peaks)
        if self._logs_peak:
            logs.update({prefix + key: peak for key, peak in peaks.items()})
        peaks.clear()


def _tensors_of_training_loop() -> list[_torch.Tensor]:
    """What the trainer reads after a step, such as the gradient's norm, is in its variables."""
    frame: _FrameType | None = _sys._getframe(1)
    while frame and not isinstance(trainer := frame.f_locals.get("self"), _transformers.Trainer):
        frame = frame.f_back
    values = [*frame.f_locals.values(), *vars(trainer).values()] if frame else []
    return [it for it in values if isinstance(it, _torch.Tensor)]


def _wrap(name: str, around: _Callable[..., _contextlib.AbstractContextManager[None]]) -> None:
    plain = getattr(_transformers.Trainer, name)

    @_functools.wraps(plain)
    def method(trainer: _Any, /, *args: _Any, **kwargs: _Any) -> _Any:
        callbacks = getattr(getattr(trainer, "callback_handler", None), "callbacks", ())
        with _contextlib.ExitStack() as stack:
            for callback in callbacks:
                if isinstance(callback, ArenaCallback):
                    stack.enter_context(around(callback, trainer, *args, **kwargs))
            return plain(trainer, *args, **kwargs)

    setattr(_transformers.Trainer, name, method)


# A subclass may replace any one of these. `auto_find_batch_size` retries between the first two.
_wrap("train", ArenaCallback._training)
_wrap("_inner_training_loop", ArenaCallback._training)
_wrap("evaluate", ArenaCallback._evaluating)
_wrap("predict", ArenaCallback._evaluating)
_wrap("evaluation_loop", ArenaCallback._evaluating)
_wrap("log", ArenaCallback._logging)
