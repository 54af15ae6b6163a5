"""maturin's build backend, in the environment that torch-sys needs."""

import contextlib
import os
import sys
import tempfile
from unittest import mock

import maturin
from maturin import *  # noqa: F403  # the hooks that compile nothing


@contextlib.contextmanager
def _environment():
    with tempfile.TemporaryDirectory() as target:
        variables = {
            # torch-sys asks the `python` on PATH for torch, and no venv need be active.
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")]),
            # It also remembers where torch was, and an isolated build deletes its torch.
            "CARGO_TARGET_DIR": os.environ.get("CARGO_TARGET_DIR", target),
            "MATURIN_NO_MISSING_BUILD_BACKEND_WARNING": "1",
        }
        with mock.patch.dict(os.environ, variables):
            yield


build_wheel = _environment()(maturin.build_wheel)
build_editable = _environment()(maturin.build_editable)
