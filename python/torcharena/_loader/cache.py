"""Keeps the adapters that were compiled on this machine. Only one that passed its trial is used."""

import fcntl
import hashlib
import os
import sys
from pathlib import Path
from typing import TextIO

from . import checks, compiler, trial

REBUILD = f"{sys.executable} -m torcharena build-adapter --force"
DIGEST_BYTES = hashlib.sha256().digest_size


def entry() -> Path:
    """Where the running torch's adapter is, or would be."""
    # For a user with no home, `~` stays as it is, and would mean a folder in the working directory.
    usual = os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache"), "/var/cache"
    caches = next(filter(os.path.isabs, usual))
    folder = os.environ.get("TORCHARENA_CACHE") or os.path.join(caches, "torcharena")
    major, minor = checks.torch_minor()
    return Path(os.path.abspath(folder), f"torch-{major}.{minor}-{compiler.fingerprint()}.so")


def seal(adapter: Path) -> None:
    """Appends the file's digest, which the dynamic loader ignores."""
    content = adapter.read_bytes()
    adapter.write_bytes(content + hashlib.sha256(content).digest())


def _is_sealed(content: bytes) -> bool:
    return hashlib.sha256(content[:-DIGEST_BYTES]).digest() == content[-DIGEST_BYTES:]


def verified(adapter: Path) -> Path:
    """Loading a file that was cut short or overwritten would crash, so this comes first."""
    try:
        content = adapter.read_bytes()
    except OSError as error:
        raise ImportError(
            f"torcharena cannot read its cached adapter ({error}). "
            "Make it readable, or set TORCHARENA_CACHE to another folder."
        ) from None
    if not _is_sealed(content):
        raise ImportError(f"torcharena's cached adapter {adapter} is damaged. Run: {REBUILD}")
    return adapter


def build(again: bool = False) -> Path:
    """Fills the entry. Of processes that ask together, one compiles and all share the outcome."""
    import torch

    adapter, torch_name = entry(), f"torch {torch.__version__}"
    try:
        adapter.parent.mkdir(parents=True, exist_ok=True)
        with adapter.with_suffix(".lock").open("a+", encoding="utf-8", errors="replace") as lock:
            failure = _take(lock)
            if adapter.exists() and not again:
                return adapter
            if failure:
                raise ImportError(failure)
            lock.truncate(0)
            try:
                _make(adapter, torch_name, again)
            except ImportError as error:
                lock.write(str(error))
                raise
        return adapter
    except OSError as error:
        cause = (
            f"{adapter.parent} cannot be written ({error}). "
            "Set TORCHARENA_CACHE to a folder that can."
        )
    except ImportError as error:
        cause = str(error)
    raise ImportError(f"torcharena cannot build an adapter for {torch_name}: {cause}")


def _take(lock: TextIO) -> str:
    """Locks the file until it is closed. If it waited for a build that failed, returns why."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return ""
    except BlockingIOError:
        _say("waiting for another process to compile the adapter.")
        fcntl.flock(lock, fcntl.LOCK_EX)
        lock.seek(0)
        return lock.read()


def _make(adapter: Path, torch_name: str, again: bool) -> None:
    # One that fails its trial stays, so the next import repeats the trial but not the compile.
    candidate = adapter.with_suffix(".untried")
    if again or not (candidate.exists() and _is_sealed(candidate.read_bytes())):
        _say(f"compiling an adapter for {torch_name} into {adapter.parent}. This happens once.")
        candidate.unlink(missing_ok=True)
        compiler.compile_to(candidate)
        seal(candidate)
    trial.run(candidate)
    candidate.replace(adapter)


def _say(news: str) -> None:
    print(f"torcharena: {news}", file=sys.stderr, flush=True)
