"""What must hold before the extension is loaded. Loading it against another torch would crash."""

import os
import re
import sys
import sysconfig

OLDEST_TORCH = (2, 10)
SETTINGS = ("", "on", "off", "poison")


def is_command_line() -> bool:
    """Whether this process is `torcharena ...` or `python -m torcharena ...`."""
    arguments: list[str] = getattr(sys, "argv", None) or [""]
    if arguments[0] == "-m":  # Python has not found the module yet
        return sys.orig_argv[-len(arguments)] in ("torcharena", "-mtorcharena")
    return os.path.basename(arguments[0]) == "torcharena"


def setting() -> str:
    return os.environ.get("TORCHARENA", "").strip().lower()


def torch_minor() -> tuple[int, int]:
    """`(2, 15)` for torch 2.15.1."""
    import torch

    numbers = re.match(r"(\d+)\.(\d+)", torch.__version__)
    return (int(numbers[1]), int(numbers[2])) if numbers else (0, 0)


def check_without_torch() -> None:
    if setting() not in SETTINGS:
        raise ImportError(f"TORCHARENA={setting()!r} is not known. Use off or poison, or unset it.")
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise ImportError("torcharena needs the GIL. Use a Python that is not free-threaded.")


def check() -> None:
    """Imports torch, and raises `ImportError` with the remedy if no adapter can suit it."""
    check_without_torch()
    oldest = "{}.{}".format(*OLDEST_TORCH)
    install = f"{sys.executable} -m pip install 'torch>={oldest}'"
    try:
        import torch
    except ImportError as error:
        raise ImportError(f"torcharena cannot import torch. Run: {install}") from error
    if torch_minor() < OLDEST_TORCH:
        raise ImportError(
            f"torcharena needs torch {oldest} or later, but {torch.__version__} is installed. "
            f"Run: {install}"
        )
    if not torch.compiled_with_cxx11_abi():
        raise ImportError(
            "torcharena needs the C++11 ABI, but this torch uses the older one. "
            f"Run: {install} --force-reinstall"
        )
