"""The interpreter ends cleanly, whatever is open and whatever else is loaded."""

import ctypes.util
import os

import pytest

from support import program


@pytest.mark.parametrize(("ending", "code"), [("pass", 0), ("sys.exit(5)", 5), ("1 / 0", 1)])
def test_exit_with_open_arenas_handles_and_threads(ending, code):
    result = program(f"""
        import sys, threading, time, torch
        from torcharena import *

        def suspended():
            with arena():
                in_generator = Resource(1, print)
                yield

        def daemon():
            with arena():
                never_freed = Resource(9, print)
                started.set()
                while True:
                    with arena():
                        x = torch.ones(1000)
                    time.sleep(1000)

        def failing(address):
            print(address)
            raise OSError

        def late():
            threading.main_thread().join()
            with Resource(5, print):
                queued.clear()

        started, generator = threading.Event(), suspended()
        next(generator)
        threading.Thread(target=daemon, daemon=True).start(), started.wait()
        block = arena(release="all").__enter__()
        model, first, second = own(torch.nn.Linear(2, 2)), Resource(2, print), Resource(3, failing)
        queued = [Resource(4, print)]
        threading.Thread(target=late).start()
        {ending}
    """)
    assert (result.returncode, result.stdout.split()) == (code, list("54321")), result.stderr


TOOLKITS = {
    "qt": "from PySide6 import QtWidgets; application = QtWidgets.QApplication([]); "
    "QtWidgets.QLabel('x').show()",
    "gtk": "import ctypes; gtk = ctypes.CDLL('libgtk-3.so.0', ctypes.RTLD_GLOBAL); "
    "gtk.gtk_init_check(None, None)",
}
NEEDS = {"qt": ["EGL", "GL", "xkbcommon", "dbus-1", "fontconfig"], "gtk": ["gtk-3"]}


@pytest.mark.parametrize("toolkit", TOOLKITS)
@pytest.mark.parametrize("is_first", [True, False])
def test_a_gui_toolkit_in_the_same_process(toolkit, is_first):
    missing = [name for name in NEEDS[toolkit] if not ctypes.util.find_library(name)]
    if missing and not os.environ.get("CI"):
        pytest.skip(f"the system lacks {missing}")
    imports = [TOOLKITS[toolkit], "import torch; from torcharena import *"][
        :: 1 if is_first else -1
    ]
    source = f"""
        {imports[0]}
        {imports[1]}
        with own(torch.nn.Conv2d(3, 64, 3)) as model, arena():
            output = model(torch.ones(2, 3, 64, 64))
        assert is_released(output) and is_released(model.weight)
    """
    # From glibc 2.34 the checks are in a library of their own.
    checks = {"MALLOC_CHECK_": "3", "LD_PRELOAD": ctypes.util.find_library("c_malloc_debug") or ""}
    result = program(source, QT_QPA_PLATFORM="offscreen", DISPLAY="", WAYLAND_DISPLAY="", **checks)
    assert result.returncode == 0, result.stderr
