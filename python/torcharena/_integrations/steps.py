"""An arena per step, for callbacks that open it in one call and close it in another."""

from types import FrameType
from typing import Any

from .._api import arena


class Steps:
    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self._options = {"name": name, **options}
        self._open: arena | None = None
        arena(**self._options)  # a bad argument should fail now, not at the first step

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": None}

    def begin(self, loop: FrameType | None = None) -> None:
        """If an exception ends the `loop` frame unannounced, the arena stops being current."""
        self.end()
        self._open = arena(**self._options)
        if loop is not None:
            self._open._tie_to(loop)
        self._open.__enter__()

    def end(self, error: BaseException | None = None) -> None:
        ending, self._open = self._open, None
        if ending is not None and error is not None:
            ending.__exit__(type(error), error, error.__traceback__)
        elif ending is not None:
            ending.__exit__(None, None, None)
