"""Loads a script or module as `python` itself would."""

import builtins
import importlib.machinery
import importlib.util
import os
import sys
from types import CodeType, ModuleType


def load(arguments: list[str], is_module: bool) -> tuple[CodeType, ModuleType]:
    """Sets `sys.argv` and `sys.path`, and returns the code with a new `__main__` to run it in."""
    target, main = arguments[0], ModuleType("__main__")
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
    if is_module:
        spec = importlib.util.find_spec(target)
        if spec and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{target}.__main__")
        code = spec and getattr(spec.loader, "get_code", lambda name: None)(spec.name)
        if not spec or not code:
            raise ImportError(f"there is no module {target!r} to run")
        main.__spec__, main.__package__, main.__loader__ = spec, spec.parent, spec.loader
        main.__file__ = target = spec.origin or target
    else:
        main.__file__ = os.path.abspath(target)
        with open(target, "rb") as file:
            code = compile(file.read(), main.__file__, "exec", dont_inherit=True)
        main.__loader__ = importlib.machinery.SourceFileLoader("__main__", main.__file__)
    vars(main)["__builtins__"] = builtins
    sys.argv = [target, *arguments[1:]]
    return code, main
