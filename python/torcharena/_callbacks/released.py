"""What a released tensor turns into, and what it says when it is used."""

from typing import Any, NamedTuple, NoReturn

import torch

from .._errors import ReleasedError
from .._lines import RawLine, line_table
from .._loader.extension import native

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


class Epitaph(NamedTuple):
    dtype: str
    shape: list[int] | None
    born: RawLine | None
    released: RawLine
    by: str
    variable: str

    @property
    def noun(self) -> str:
        shape = "" if self.shape is None else f" of shape {tuple(self.shape)}"
        return f"{self.dtype} tensor{shape}"

    def explain(self, verb: str) -> str:
        remedy = {
            "locals": f"To use it after the block, write keep({self.variable or '...'}) inside it.",
            "all": 'release="all" takes stored tensors too. To spare one, keep() it in the block.',
            "adopt": "The arena had adopted it. To use it after the block, do not adopt it.",
            "release": "Call release() after its last use, or clone() it first.",
            "close": "Its owner was closed. Close that after the last use, or clone() it first.",
        }[self.by]
        ending = "closed" if self.by == "close" else "released"
        lines = line_table(("born", self.born), (ending, self.released))
        return "\n".join([f"this {self.noun} {verb}.", *lines, remedy])


def released_error(epitaph: tuple[Any, ...] | None) -> ReleasedError:
    if epitaph is None:
        return ReleasedError("this tensor was released.")
    return ReleasedError(Epitaph(*epitaph).explain("was released"))


def freed_graph_error(arena_line: RawLine) -> ReleasedError:
    lines = line_table(("freed", arena_line))
    remedy = "Run backward inside the block, escape() or keep() the result, or detach() it."
    heading = "backward reached a part of the graph that free_graphs=True freed."
    return ReleasedError("\n".join([heading, *lines, remedy]))


def _refuse(*uses: object) -> NoReturn:
    epitaphs = filter(None, map(native.epitaph, native.tensors_in(uses)))
    raise released_error(next(epitaphs, None))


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
        epitaph = native.epitaph(self)
        return f"<released {Epitaph(*epitaph).noun if epitaph else 'tensor'}>"

    def __format__(self, spec: str) -> str:
        return _refuse(self) if spec else repr(self)

    def __hash__(self) -> int:
        return id(self)
