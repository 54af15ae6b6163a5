"""Tries a new adapter in a process of its own, since a wrong one may crash."""

import os
import subprocess
import sys
from pathlib import Path

# Names the adapter on trial. Unlike an argument, it is seen even by a `sitecustomize` that imports
# torcharena, which would otherwise wait for the very build that started it.
VARIABLE = "_TORCHARENA_ADAPTER_ON_TRIAL"
PASSED = "torcharena: the self-test passed"
PROGRAM = f"from torcharena._cli import probes; probes.try_adapter(); print({PASSED!r})"
SECONDS = 600


def run_child(
    command: list[str], adapter: Path, timeout: float | None = None
) -> subprocess.CompletedProcess[str]:
    """The child finds this process's torch and torcharena, with arenas switched on."""
    path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        env={**os.environ, VARIABLE: str(adapter), "TORCHARENA": "on", "PYTHONPATH": path},
        timeout=timeout,
    )


def run(adapter: Path) -> None:
    """Raises `ImportError` with the cause and the remedy."""
    try:
        child = run_child([sys.executable or "", "-P", "-c", PROGRAM], adapter, SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ImportError(
            f"its self-test did not run ({error}). In a shell, run: torcharena build-adapter"
        ) from None
    if child.returncode or PASSED not in child.stdout:
        raise ImportError(
            f"it compiled, but failed its self-test with code {child.returncode}. "
            "Upgrade torcharena, or go back to an older torch. To try another compiler, set CXX "
            "and run: torcharena build-adapter --force\n"
            + "\n".join(child.stderr.splitlines()[-10:])
        )
