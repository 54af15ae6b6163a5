"""Waits for the program to import torch, since it may set torch's variables first."""

import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def after_torch_is_imported(action: Callable[[], None]) -> None:
    """Calls `action` once, on the importing thread, before its `import` returns."""
    if "torch" in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(action))


class _Finder:
    """Leaves the finding to the other finders, and notes when what they found has been run."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._actions = [action]
        self._has_torch = False
        self._thread = threading.local()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # The action imports this package, so it must also wait for a half-imported part of that.
        if not self._actions or (name != "torch" and not name.startswith("torcharena.")):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (it.find_spec(name, path, target) for it in later if hasattr(it, "find_spec"))
        spec = next(filter(None, found), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec, self._execute)  # type: ignore[assignment]
        return spec

    def _execute(self, module: ModuleType, execute: Callable[[ModuleType], None]) -> None:
        depth = getattr(self._thread, "depth", 0)
        self._thread.depth = depth + 1
        try:
            execute(module)
            self._has_torch |= module.__name__ == "torch"
        finally:
            self._thread.depth = depth
        if depth == 0 and self._has_torch and self._actions:
            action = self._actions.pop()
            # A new list, since another thread may be going through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            action()


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(
        self, spec: ModuleSpec, around: Callable[[ModuleType, Callable[[ModuleType], None]], None]
    ) -> None:
        assert spec.loader
        self._spec, self._loader, self._around = spec, spec.loader, around

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._around(module, self._loader.exec_module)
