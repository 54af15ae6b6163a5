"""What the extension assumes of torch and no compiler can check. Checking it cannot crash."""

import ctypes
import sys

# The numbers of `tp_alloc`, `tp_clear` and `tp_dealloc` in CPython's stable ABI.
SLOTS = (47, 51, 52)


def _slots(cls: type) -> list[int]:
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    get_slot = signature(("PyType_GetSlot", ctypes.pythonapi))
    return [get_slot(cls, number) for number in SLOTS]


def check() -> None:
    """Must run before the extension hooks the tensor classes."""
    import torch

    class Plain:
        pass

    class Subclass(torch.Tensor):
        pass

    tensor = torch.ones(2)
    alone = sys.getrefcount(tensor)
    views = [tensor.view(2), tensor.view(2)]
    shared = sys.getrefcount(tensor)
    views.clear()
    first_field = ctypes.c_size_t.from_address(id(tensor) + object.__basicsize__).value
    claims = {
        "a tensor's native users share one reference to its object": (
            shared - 1 == alone == sys.getrefcount(tensor)
        ),
        "the native tensor follows the object's header": first_field == tensor._cdata,
        "tensor classes allocate and free as plain classes do": (
            _slots(torch.Tensor) == _slots(Subclass) == _slots(Plain)
        ),
    }
    if failed := [name for name, holds in claims.items() if not holds]:
        raise ImportError(f"in this torch, it is not true that {' or that '.join(failed)}")
