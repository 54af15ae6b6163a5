"""What is said about a handle that was closed, or should have been."""

from .._errors import ReleasedError
from .._lines import Line, line_table, rank, rank_prefix
from .._loader.extension import native
from .warn import warn_at

_ENDINGS = {
    native.HandleEnd.CLOSED: "closed",
    native.HandleEnd.TRANSFERRED: "transferred",
    native.HandleEnd.CLAIMED: "claimed",
}
_FATES = {
    native.Fate.DISOWNED: "gave up ownership",
    native.Fate.FREED: "was freed",
    native.Fate.QUEUED: "will be freed by its thread",
}


def closed_error(label: str, made: Line, how: native.HandleEnd, end: Line) -> ReleasedError:
    moved = how == native.HandleEnd.TRANSFERRED
    lines = line_table(("made", made), ("moved" if moved else _ENDINGS[how], end))
    remedy = (
        "Use the handle that the ticket's claim() returns."
        if moved
        else "Close it after its last use. To take it out of an arena, keep() it."
    )
    return ReleasedError("\n".join([f"this {label} was {_ENDINGS[how]}.", *lines, remedy]))


def warn_unclosed(label: str, made: Line, fate: native.Fate) -> None:
    text = f"{rank_prefix(rank())}the {label} made at {made} was never closed. It {_FATES[fate]}."
    warn_at(ResourceWarning(text), made)
