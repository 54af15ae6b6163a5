"""Handles: one owner, one thread, one release."""

import ctypes
import operator
from collections.abc import Callable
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
