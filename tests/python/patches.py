"""Runs the given code, and prints what that replaced in torch and the standard library."""

import concurrent.futures.thread  # noqa: F401  # loaded first, so that it is compared too
import ctypes
import json
import multiprocessing.pool  # noqa: F401
import sys
import types
from pathlib import Path

import numpy as np
import torch

# Numbers in CPython's stable ABI.
SLOTS = {"tp_alloc": 47, "tp_clear": 51, "tp_dealloc": 52, "tp_free": 74}
get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)


def word(address, index):
    return ctypes.c_size_t.from_address(address + 8 * index).value


def identity(value):
    """With the C functions behind it, which can be replaced in an object that stays the same."""
    match type(value):
        case types.BuiltinFunctionType:
            return id(value), word(word(id(value), 2), 1)
        case types.MethodDescriptorType:
            return id(value), word(word(id(value), 5), 1)
        case types.GetSetDescriptorType:
            return id(value), word(word(id(value), 5), 1), word(word(id(value), 5), 2)
        case types.WrapperDescriptorType:
            return id(value), word(id(value), 6)
    return id(value)


def owners():
    """Each module and class, with every name that it goes by."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in {"torch", *sys.stdlib_module_names}:
            found.setdefault(id(module), (module, []))[1].append(name)
            for key, value in list(vars(module).items()):
                if issubclass(type(value), type):
                    found.setdefault(id(value), (value, []))[1].append(f"{name}.{key}")
    return found


def attributes(owner):
    def is_code(value):
        return callable(value) or hasattr(type(value), "__get__")

    found = {key: (identity(it), it) for key, it in list(vars(owner).items()) if is_code(it)}
    if issubclass(type(owner), type):
        found |= {name: (get_slot(owner, number), None) for name, number in SLOTS.items()}
    return found


def names_of(owner, key, value):
    """Its own names, those in its base classes, and those of a function that is an alias."""
    family = owner.__mro__ if issubclass(type(owner), type) else [owner]
    names = [f"{name}.{key}" for it in family for name in known.get(id(it), (0, []))[1]]
    if type(value) is types.BuiltinFunctionType:
        names.append(f"{value.__module__}.{value.__name__}")
    if home := getattr(value, "__dict__", None) is None and getattr(value, "__objclass__", None):
        names += [f"{name}.{value.__name__}" for name in known.get(id(home), (0, []))[1]]
    return names


def pointers_into_the_adapter():
    """How many entries of libtorch's vtables and tables of imports lead to our code."""
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    spans = [(*(int(end, 16) for end in it[0].split("-")), it[1], it[-1]) for it in maps]
    adapter = str(sys.modules["torcharena._loader.extension"].adapter_file.resolve())
    ((first, last),) = [span[:2] for span in spans if span[3] == adapter and "x" in span[2]]
    count = 0
    for library in "libc10.so", "libtorch_cpu.so", "libtorch_python.so":
        own = [span for span in spans if span[3].endswith(library)]
        code = max(index for index, span in enumerate(own) if "x" in span[2])
        for start, end, *_ in own[code + 2 :]:
            words = np.frombuffer(ctypes.string_at(start, end - start), np.uint64)
            count += int(((first <= words) & (words < last)).sum())
    return count


known = owners()
before = {key: attributes(owner) for key, (owner, _) in known.items()}
exec("from torcharena import *\n" + sys.argv[1], {"torch": torch})
changed = []
for number, (owner, _) in known.items():
    old, new = before[number], attributes(owner)
    # A module gains attributes as its submodules are imported.
    keys = old.keys() | new.keys() if issubclass(type(owner), type) else old.keys()
    for key in keys:
        if old.get(key, [None])[0] != new.get(key, [None])[0]:
            changed.append(names_of(owner, key, old.get(key, [None, None])[1]))
print(json.dumps({"attributes": changed, "native": pointers_into_the_adapter()}))
