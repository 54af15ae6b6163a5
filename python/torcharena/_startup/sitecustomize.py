"""The first code in each Python process of `torcharena run`, and in the children of a memory limit.

Python finds it through `PYTHONPATH`. It puts `sys.path` back, and waits for the program to import
torch, since the program may set torch's variables first. It imports nothing that
Python has not loaded by itself, so that the program's own module of that name is still found.
"""

import _thread
import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

    _Execute = Callable[[ModuleType], None]


_LOADED = frozenset(sys.modules)


class _Finder:
    """Leaves the finding to the other finders, and notes when what they found has been run."""

    def __init__(self, action: "Callable[[], None]") -> None:
        self._actions = [action]
        self._has_torch = False
        self._thread = _thread._local()

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        # The action imports this package, so it must also wait for a half-imported part of that.
        if not self._actions or (name != "torch" and name.partition(".")[0] != "torcharena"):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (it.find_spec(name, path, target) for it in later if hasattr(it, "find_spec"))
        spec = next(filter(None, found), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec, self._execute)  # type: ignore[assignment]
        return spec

    def _stop(self) -> "Callable[[], None] | None":
        """Returns the action, if it is still to be taken."""
        action = self._actions.pop() if self._actions else None
        # A new list, since another thread may be going through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        return action

    def _execute(self, module: "ModuleType", execute: "_Execute") -> None:
        depth = getattr(self._thread, "depth", 0)
        self._thread.depth = depth + 1
        try:
            execute(module)
            self._has_torch |= module.__name__ == "torch"
        finally:
            self._thread.depth = depth
        if depth == 0 and self._has_torch and (action := self._stop()):
            action()


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(
        self, spec: "ModuleSpec", around: "Callable[[ModuleType, _Execute], None]"
    ) -> None:
        assert spec.loader
        self._spec, self._loader, self._around = spec, spec.loader, around

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._around(module, self._loader.exec_module)


def _say(text: str) -> None:
    try:  # noqa: SIM105, since `contextlib` is not loaded
        os.write(2, os.fsencode(f"torcharena: {text}\n"))
    except OSError:
        pass


def _with_standard_modules(work: "Callable[[], None]") -> None:
    """A file of the program's, such as `html.py`, must not stand in for a module that we import."""
    home = os.path.abspath(sys.path[0])
    files = os.listdir(home) if os.path.isdir(home) and not sys.flags.safe_path else []
    names = sys.stdlib_module_names.intersection(it.removesuffix(".py") for it in files)
    # Those that Python had loaded before the program began are the standard ones.
    names -= _LOADED
    if not names:
        return work()

    def take_modules() -> "dict[str, ModuleType]":
        return {it: sys.modules.pop(it) for it in [*sys.modules] if it.partition(".")[0] in names}

    first, own = sys.path.pop(0), take_modules()
    try:
        work()
    finally:
        take_modules()
        sys.modules.update(own)
        sys.path.insert(0, first)


def _join(is_main: bool) -> None:
    from torcharena import _job, _native
    from torcharena._loader import checks

    settings = marshal.loads(bytes.fromhex(_SETTINGS)) if _SETTINGS else None
    if settings and settings["version"] == _native.VERSION and checks.setting() != "off":
        from torcharena._cli.member import reporter

        reporter.start(settings, is_main)
    if job := _job.inherited():
        from torcharena._api import memory

        memory.join(job, is_root=is_main and bool(settings and settings["memory"]))


def _on_importing_torch() -> None:
    from importlib.util import find_spec

    is_main = os.getpid() == _MAIN
    # In another environment its memory still counts, but nothing is known of its tensors.
    if not is_main and not find_spec("torcharena"):
        return
    try:
        _with_standard_modules(lambda: _join(is_main))
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        if not is_main:
            return _say(f"the tensors of process {os.getpid()} are not watched or moved: {error}")
        # An error that the program could catch would leave it running with no limit.
        _say(str(error))
        raise SystemExit(2) from None


def _restore_environment(hidden: "dict[str, str]") -> None:
    """This folder stays on the path, for the program's children."""
    paths = os.path.dirname(__file__), hidden.pop("PYTHONPATH", "")
    os.environ.update(hidden, PYTHONPATH=os.pathsep.join(filter(None, paths)))


_SETTINGS = os.environ.get("TORCHARENA_SUPERVISOR")
_MAIN = os.getpid() if "TORCHARENA_RUN" in os.environ else None
sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
sys.path_importer_cache.pop(os.path.dirname(__file__), None)
if _MAIN:
    _restore_environment(marshal.loads(bytes.fromhex(os.environ.pop("TORCHARENA_RUN"))))
if "torch" in sys.modules:  # by a .pth file
    _on_importing_torch()
else:
    sys.meta_path.insert(0, _Finder(_on_importing_torch))
# The environment's own, if it has one. If not, Python expects the error.
del sys.modules[__name__]
__import__(__name__)
