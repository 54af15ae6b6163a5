"""Runs a script, folder, archive or module as `python` itself would."""

import builtins
import importlib.machinery
import importlib.util
import os
import pkgutil
import runpy
import sys
from types import CodeType, ModuleType


class NotFound(Exception):
    """There is nothing to run by that name."""


class Program:
    def __init__(self, arguments: list[str], is_module: bool) -> None:
        """Sets `sys.argv` and `sys.path`, and runs nothing of the user's."""
        self._target, self._is_module = arguments[0], is_module
        self._code: CodeType | None = None
        self.main = ModuleType("__main__")
        vars(self.main).update(__builtins__=builtins, __annotations__={})
        path = os.path.join(os.getcwd(), self._target) if not is_module else ""
        if not sys.flags.safe_path:
            del sys.path[0]
        if is_module:
            self._prepend_unless_safe(os.getcwd())
            self.file = _file_of(self._target)
        elif pkgutil.get_importer(path):
            sys.path.insert(0, path)
            self.file = os.path.join(path, "__main__.py")
        else:
            self._prepend_unless_safe(os.path.dirname(os.path.realpath(path)))
            self.file = path
            self._load_script()
        sys.argv = ["-m" if is_module else self._target, *arguments[1:]]

    @staticmethod
    def _prepend_unless_safe(folder: str) -> None:
        if not sys.flags.safe_path:
            sys.path.insert(0, folder)

    def _load_script(self) -> None:
        # `runpy.run_path` would undo its `__main__` on returning, while threads still need it.
        loader: type[importlib.machinery.SourceFileLoader]
        loader = importlib.machinery.SourceFileLoader
        with open(self._target, "rb") as file:
            if self.file.endswith(".pyc"):
                self._code = pkgutil.read_code(file)
                loader = importlib.machinery.SourcelessFileLoader  # type: ignore[assignment]
                if self._code is None:
                    raise ValueError(f"{self._target} was compiled by another version of Python")
            else:
                self._code = compile(file.read(), self.file, "exec", dont_inherit=True)
        names = {"__file__": self.file, "__cached__": None}
        vars(self.main).update(names, __loader__=loader("__main__", self.file))

    def run(self) -> None:
        # The old `__main__` may be running this function, so it must not be freed.
        self._launcher, sys.modules["__main__"] = sys.modules["__main__"], self.main
        if self._code:
            exec(self._code, vars(self.main))
            return
        name = self._target if self._is_module else "__main__"
        try:
            # What the interpreter itself calls for these.
            runpy._run_module_as_main(name, self._is_module)  # type: ignore[attr-defined]
        except SystemExit as error:
            if isinstance(cause := error.__context__, runpy._Error):  # type: ignore[attr-defined]
                raise NotFound(f"there is no module {name!r} to run: {cause}") from None
            raise


def _file_of(module: str) -> str:
    """The file that `-m` will run, found without importing the packages around it."""
    name, *inner = [*module.split("."), "__main__"]
    try:
        spec = importlib.util.find_spec(name) if name else None
    except (ImportError, ValueError):
        spec = None
    for part in inner:
        if spec is None or spec.submodule_search_locations is None:
            break
        spec = importlib.machinery.PathFinder.find_spec(part, [*spec.submodule_search_locations])
    return spec.origin if spec and spec.origin else module
