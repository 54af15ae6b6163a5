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
        """Ends this handle, and returns a `Ticket` that another thread can `claim()`."""
        ticket: Ticket[Self] = Ticket()
        self._transfer(ticket)
        ticket._class, ticket._attributes = type(self), getattr(self, "__dict__", None)
        return ticket


class Ticket(_Unique, Generic[_H]):
    """What `transfer()` returns. It owns the handle's object until a thread claims it."""

    __slots__ = ("_attributes", "_class")
    _class: type[_H]
    _attributes: dict[str, Any] | None

    def claim(self) -> _H:
        """Returns a new handle that belongs to the calling thread. It works only once."""
        handle = native.Handle.__new__(self._class)
        self._claim(handle)
        if self._attributes:
            vars(handle).update(self._attributes)
        return handle


class Owned(_Handle, Generic[_T]):
    """The handle that `own()` returns. `with` gives the object, and closes it at the end."""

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
    """Returns an `Owned` handle on a tensor, module or optimizer.

    Closing the handle releases the tensors of `obj`, whatever else refers to them.
    """
    return Owned(obj)


class Shared(_Unique, Generic[_T]):
    """The handle that `share()` returns. `with` gives the handle, and closes it at the end.

    `close()` and `replace()` never wait. The old object is released when its last borrow ends, on
    that borrower's thread.
    """

    __slots__ = ()

    def __init__(self, obj: _T) -> None:
        self._share(obj)

    def borrow(self) -> "AbstractContextManager[_T, None]":
        """Use as `with shared.borrow() as obj:`. The object stays usable until the block ends.

        After `close()`, this raises `ReleasedError`.
        """
        return self._borrow()

    def replace(self, new: _T) -> None:
        """Takes ownership of `new`, which later borrows get, and closes the old object."""
        self._replace(new)

    if TYPE_CHECKING:

        def __enter__(self) -> Self: ...


def share(obj: _T) -> Shared[_T]:
    """Returns a `Shared` handle on a tensor, module or optimizer, which any thread can borrow."""
    return Shared(obj)


class Resource(_Handle):
    """A handle on a native pointer. Closing it calls `free(address)`, which never runs twice.

    `free` runs on the handle's own thread, unless that thread has ended or a ticket is dropped.

    Args:
        address: An integer or a ctypes pointer. `free` gets it as it was given.
        free: The function that frees it.
        nbytes: Its size, which counts in `stats()` and in limits. If that would exceed a limit,
            the pointer is freed and `torch.OutOfMemoryError` is raised.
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
