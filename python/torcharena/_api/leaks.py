"""`leak_check()`."""

from collections.abc import Iterable

from .._loader.extension import native
from .._report.suppressions import Suppressions
from .blocks import Block


class leak_check(Block):
    """An arena that raises `LeakError` if anything born in it survives.

    Kept tensors and training state may survive.

    Args:
        stacks: Records the whole call stack of each birth.
        suppress: Patterns for files, functions or holders that may leak. `*` matches any text.
    """

    def __init__(self, *, stacks: bool = False, suppress: Iterable[str] = ()) -> None:
        if not isinstance(stacks, bool):
            raise TypeError(f"stacks must be True or False, not {type(stacks).__name__}")
        self._suppressions = Suppressions(suppress)
        super().__init__("leak_check")
        self._set_purpose(native.Purpose.LEAK_CHECK, stacks)
