"""What a released tensor turns into, and what a use of it says, in a real run or a dry one."""

from typing import Any, NoReturn

import torch

from .._errors import ReleasedError
from .._lines import Line, line_table
from .._loader.extension import native
from .warn import warn_once

_READABLE = frozenset(
    f"__{name}__"
    for name in (
        "class",
        "dict",
        "doc",
        "hash",
        "module",
        "repr",
        "torch_dispatch",
        "torch_function",
    )
)


_REMEDIES = {
    native.Cause.LOCALS: "To use it after the block, write keep({variable}) inside it.",
    native.Cause.ALL: 'release="all" takes stored tensors too. '
    "To spare one, keep() it in the block.",
    native.Cause.ADOPT: "The arena had adopted it. To use it after the block, do not adopt it.",
    native.Cause.RELEASE: "Call release() after its last use, or clone() it first.",
    native.Cause.CLOSE: "Its owner was closed. Close that after the last use, or clone() it first.",
}


def _noun(record: native.ReleaseRecord | None) -> str:
    if record is None:
        return "tensor"
    shape = "" if record.shape is None else f" of shape {tuple(record.shape)}"
    return f"{record.dtype} tensor{shape}"


def explain(record: native.ReleaseRecord, verb: str) -> str:
    remedy = _REMEDIES[record.cause].format(variable=record.variable or "...")
    ending = "closed" if record.cause == native.Cause.CLOSE else "released"
    lines = line_table(("born", record.born), (ending, record.released))
    return "\n".join([f"this {_noun(record)} {verb}.", *lines, remedy])


def released_error(record: native.ReleaseRecord | None) -> ReleasedError:
    return ReleasedError(explain(record, "was released") if record else "this tensor was released.")


def freed_graph_error(arena_line: Line) -> ReleasedError:
    lines = line_table(("freed", arena_line))
    remedy = "Run backward inside the block, escape() or keep() the result, or detach() it."
    heading = "backward reached a part of the graph that free_graphs=True freed."
    return ReleasedError("\n".join([heading, *lines, remedy]))


def mark_dry_run(tensor: torch.Tensor, record: native.ReleaseRecord) -> None:
    # The mark is native: torch acts differently on a subclass, an attribute or a weak reference.
    native.warn_on_use(tensor, f"dry run: {explain(record, 'would have been released')}")


def warn_dry_run_close(label: str, arena_line: Line) -> None:
    lines = [f"dry run: this {label} would have been closed.", *line_table(("closed", arena_line))]
    warn_once("\n".join(lines), native.user_line())


def _refuse(*uses: object) -> NoReturn:
    records = filter(None, map(native.release_record, native.tensors_in(uses)))
    raise released_error(next(records, None))


class ReleasedTensor(torch.Tensor):
    """Raises wherever Python can intercept a use. Its native tensor raises everywhere else."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _refuse(args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        _refuse(args, kwargs)

    def __getattribute__(self, name: str) -> Any:
        # Debuggers and heap walkers probe every object for private names.
        is_probe = name.startswith("_") and not hasattr(torch.Tensor, name)
        if is_probe or name in _READABLE:
            return object.__getattribute__(self, name)
        _refuse(self)

    def __setattr__(self, name: str, value: object) -> None:
        _refuse(self)

    def __delattr__(self, name: str) -> None:
        _refuse(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<released {_noun(native.release_record(self))}>"

    def __format__(self, spec: str) -> str:
        return _refuse(self) if spec else repr(self)

    def __hash__(self) -> int:
        return id(self)
