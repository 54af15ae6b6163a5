"""Handles: one owner, and one release."""

import ctypes
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar, cast

from .._loader.extension import native

_T = TypeVar("_T")
_H = TypeVar("_H", bound="_Handle")


class _Unique(native.Handle):
    __slots__ = ()
    __del__ = native.Handle._abandon

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(f"{self!r} has one owner, so it cannot be copied or pickled")


class _Handle(_Unique):
    __slots__ = ()

    def transfer(self) -> "Ticket[Self]":
        """Ends this handle, and returns a ticket whose `claim()` makes a new one on any thread."""
        ticket: Ticket[Self] = Ticket()
        self._transfer(ticket)
        ticket._class, ticket._attributes = type(self), getattr(self, "__dict__", None)
        return ticket


class Ticket(_Unique, Generic[_H]):
    """Ownership on its way to another thread."""

    __slots__ = ("_attributes", "_class")
    _class: type[_H]
    _attributes: dict[str, Any] | None

    def claim(self) -> _H:
        """Returns a handle that belongs to the calling thread. It works once."""
        handle = native.Handle.__new__(self._class)
        self._claim(handle)
        if self._attributes:
            vars(handle).update(self._attributes)
        return handle


class Owned(_Handle, Generic[_T]):
    """Owns a tensor, module or optimizer. `own()` makes one, and `with` yields the object."""

    __slots__ = ()

    def __init__(self, obj: _T) -> None:
        self._own(obj, f"handle on a {type(obj).__name__}")

    @property
    def value(self) -> _T:
        """The object that it owns."""
        return cast(_T, self._object())

    if TYPE_CHECKING:

        def __enter__(self) -> _T: ...


def own(obj: _T) -> Owned[_T]:
    """Returns a handle whose `close()` releases `obj`, whoever else refers to it."""
    return Owned(obj)


class Shared(_Unique, Generic[_T]):
    """Owns a tensor, module or optimizer that any thread may borrow. `share()` makes one.

    `with` yields the handle. `close()` and `replace()` never wait: the object that they give up
    closes when its last borrow ends, on that borrower's thread.
    """

    __slots__ = ()

    def __init__(self, obj: _T) -> None:
        self._share(obj)

    def borrow(self) -> "AbstractContextManager[_T, None]":
        """For a `with`, which yields the current object and keeps it open until the block ends."""
        return self._borrow()

    def replace(self, new: _T) -> None:
        """Takes over `new`, which later borrows get."""
        self._replace(new)

    if TYPE_CHECKING:

        def __enter__(self) -> Self: ...


def share(obj: _T) -> Shared[_T]:
    """Returns a handle on `obj` for any number of threads. It closes after the last of them."""
    return Shared(obj)


class Resource(_Handle):
    """Owns a native pointer. `free(address)` runs at most once, and only on this thread.

    Args:
        address: An integer or a ctypes pointer. `free` gets it as it was given.
        free: Releases it.
        nbytes: Counts in `stats()` and towards the limits of the current arenas.
        name: Shown in errors and warnings.
    """

    __slots__ = ()

    def __init__(
        self,
        address: Any,
        free: Callable[[Any], object],
        *,
        nbytes: int = 0,
        name: str | None = None,
    ) -> None:
        is_pointer = isinstance(address, ctypes.c_void_p | ctypes._Pointer)
        if address is None or not (address if is_pointer else _natural("address", address, 64)):
            raise ValueError("address is null. The call that should have made it has failed.")
        if not callable(free):
            raise TypeError(f"free must be callable, not {type(free).__name__}")
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a string or None, not {type(name).__name__}")
        label = "Resource" if name is None else f"Resource {name!r}"
        self._hold(address, free, _natural("nbytes", nbytes, 56), label)

    @property
    def address(self) -> Any:
        """The pointer, as it was given."""
        return self._object()

    if TYPE_CHECKING:

        def __enter__(self) -> Self: ...


def _natural(name: str, value: Any, bits: int) -> int:
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    number = operator.index(value)
    if not 0 <= number < 1 << bits:
        raise ValueError(f"{name} must be from 0 to 2**{bits} - 1, not {number}")
    return number
