"""What must hold before the extension is loaded. Loading it against another torch would crash."""

import os
import sys
import sysconfig

TORCH_VERSION = "2.15.0"
SETTINGS = ("", "on", "off", "poison")


def is_command_line() -> bool:
    """Whether this process is `torcharena ...` or `python -m torcharena ...`."""
    arguments: list[str] = getattr(sys, "argv", None) or [""]
    if arguments[0] == "-m":  # Python has not found the module yet
        return sys.orig_argv[-len(arguments)] in ("torcharena", "-mtorcharena")
    return os.path.basename(arguments[0]) == "torcharena"


def setting() -> str:
    return os.environ.get("TORCHARENA", "").strip().lower()


def check() -> None:
    """Imports torch, and raises `ImportError` with the remedy if the extension does not suit it."""
    if setting() not in SETTINGS:
        raise ImportError(f"TORCHARENA={setting()!r} is not known. Use off or poison, or unset it.")
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise ImportError("torcharena needs the GIL. Use a Python that is not free-threaded.")
    install = f"{sys.executable} -m pip install"
    requirement = f"torch=={TORCH_VERSION}"
    try:
        import torch
    except ImportError as error:
        raise ImportError(
            f"torcharena cannot import torch. Run: {install} {requirement}"
        ) from error
    if torch.__version__.partition("+")[0] != TORCH_VERSION:
        raise ImportError(
            f"torcharena was built for torch {TORCH_VERSION}, but {torch.__version__} is "
            f"installed. Run: {install} {requirement}"
        )
    if not torch.compiled_with_cxx11_abi():
        raise ImportError(
            "torcharena was built for the C++11 ABI, but this torch uses the older one. "
            f"Run: {install} --force-reinstall {requirement}"
        )
