"""Compiles the adapter against the running torch."""

import hashlib
import os
import platform
import shlex
import sysconfig
from pathlib import Path

from . import trial

SOURCES = Path(__file__).with_name("shim")
# The wheel's adapters are compiled with the same file.
FLAGS = Path(__file__).with_name("compile_flags.txt")
LIBRARIES = ("c10", "torch_cpu", "torch_python")


def _torch_folders() -> tuple[Path, Path]:
    """Torch's package, and its environment, where conda-forge keeps the headers and libraries."""
    import torch

    package = Path(torch.__file__).parent
    return package, (package / "../../../..").resolve()


def fingerprint() -> str:
    """Changes with anything that needs another adapter: our sources, torch, Python or libc."""
    import torch

    sources = [FLAGS, *sorted([*SOURCES.glob("*.cpp"), *SOURCES.glob("*.h")])]
    # Two builds of torch may give the same version and commit, but hardly the same sizes.
    libraries = [root / f"lib/lib{name}.so" for root in _torch_folders() for name in LIBRARIES]
    inputs = (
        [file.read_bytes() for file in sources],
        [str(torch.__version__), torch.version.git_version],
        [os.path.getsize(file) for file in libraries if os.path.exists(file)],
        [sysconfig.get_config_var("SOABI"), platform.libc_ver()],
    )
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


def compile_to(output: Path) -> None:
    """Raises `ImportError` with the cause and the remedy."""
    python_headers = Path(sysconfig.get_path("include"))
    if not (python_headers / "Python.h").exists():
        raise ImportError(
            f"Python.h is not in {python_headers}. "
            "Install Python's headers, such as the package python3-dev."
        )
    package, prefix = _torch_folders()
    compiler = os.environ.get("CXX", "").strip() or "c++"
    arguments = [f"@{FLAGS}", str(SOURCES / "adapter.cpp"), "-o", str(output)]
    arguments += [f"-isystem{python_headers}"]
    for root, option in (package, "-isystem"), (prefix, "-idirafter"):
        arguments += [f"{option}{root}/include", f"{option}{root}/include/torch/csrc/api/include"]
        arguments += [f"-L{root}/lib"]
    arguments += [f"-l{name}" for name in LIBRARIES] + ["-ldl"]
    try:
        command = [*shlex.split(compiler), *arguments]
        result = trial.run_child(command, output)
    except (OSError, ValueError) as error:
        raise ImportError(
            f"the C++ compiler {compiler!r} does not start ({error}). "
            "Install one, such as g++, or name one in CXX."
        ) from None
    if result.returncode or not output.exists():
        lines = result.stderr.splitlines()
        errors = [line for line in lines if "error" in line] or lines
        raise ImportError(
            f"the compiler failed with code {result.returncode}. If it is too old for C++20, name "
            "another in CXX. Otherwise upgrade torcharena, or go back to an older torch.\n"
            + "\n".join([shlex.join(command), *errors[:10]])
        )
