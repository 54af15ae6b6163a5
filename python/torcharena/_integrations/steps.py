"""An arena per step, for callbacks that open it in one call and close it in another."""

from collections.abc import Mapping
from os import PathLike
from typing import Any, Literal, TypedDict

from .._api import arena


class ArenaOptions(TypedDict, total=False):
    """The keyword arguments of `arena`, apart from `profile`."""

    limit: float | str | Mapping[Any, float | str | None] | None
    spill: bool | str | PathLike[str] | None
    release: Literal["locals", "all", "none"]
    free_graphs: bool
    dry_run: bool


def check_flag(name: str, value: bool) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")
    return value


class Steps:
    def __init__(self, name: str, options: ArenaOptions) -> None:
        if options.get("profile"):
            raise TypeError(
                "a callback takes no profile=True, since nothing could read a step's report. "
                "Put `with arena(profile=True) as run:` around the trainer, and read run.report()."
            )
        self.name, self.options = name, options
        self._open: arena | None = None
        arena(name, **options)  # a bad argument should fail now, not at the first step

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": None}

    @property
    def releases_all(self) -> bool:
        return self.options.get("release") == "all"

    def begin(self) -> None:
        self.end()
        self._open = arena(self.name, **self.options)
        self._open.__enter__()

    def spare(self, results: object) -> None:
        """Lets what the trainer will read after the step escape from it."""
        if self._open is not None:
            self._open.escape(results)

    def end(self, error: BaseException | None = None) -> dict[str, int]:
        """Returns the step's peak on each device that it used, under names for a logger."""
        ending, self._open = self._open, None
        if ending is None:
            return {}
        if error is None:
            ending.__exit__(None, None, None)
        else:
            ending.__exit__(type(error), error, error.__traceback__)
        # Some loggers refuse a colon.
        return {
            f"peak_bytes_{device.replace(':', '')}": ending.stats_on(device).peak_bytes
            for device in ending._devices()
        }
