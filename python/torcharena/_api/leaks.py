"""`leak_check()`."""

from collections.abc import Iterable

from .._loader.extension import native
from .._report.suppressions import Suppressions
from .blocks import Block


class leak_check(Block):
    """An arena that raises `LeakError` if a tensor created in it is still alive at its end.

    Tensors passed to `keep()` may stay alive, and so may training state, such as gradients.

    Args:
        stacks: Record the whole call stack that created each tensor.
        suppress: Patterns for files, functions or holders that may leak. `*` matches any text.
    """

    def __init__(self, *, stacks: bool = False, suppress: Iterable[str] = ()) -> None:
        if not isinstance(stacks, bool):
            raise TypeError(f"stacks must be True or False, not {type(stacks).__name__}")
        self._suppressions = Suppressions(suppress)
        super().__init__("leak_check")
        self._set_purpose(native.Purpose.LEAK_CHECK, stacks)
