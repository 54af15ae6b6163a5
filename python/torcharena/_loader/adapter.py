"""Compiles the adapter for the running torch, once."""

import hashlib
import os
import subprocess
import sysconfig
from pathlib import Path

SOURCE = Path(__file__).with_name("shim")


def find() -> Path:
    import torch

    sources = b"".join(file.read_bytes() for file in sorted(SOURCE.iterdir()))
    key = hashlib.sha256(torch.__version__.encode() + sources).hexdigest()[:16]
    adapter = Path.home() / ".cache" / "torcharena" / f"{key}.so"
    if not adapter.exists():
        adapter.parent.mkdir(parents=True, exist_ok=True)
        root, partial = Path(torch.__file__).parent, adapter.with_suffix(f".{os.getpid()}")
        headers = root / "include", root / "include/torch/csrc/api/include"
        command = [
            "c++",
            "-std=c++20",
            "-O2",
            "-DNDEBUG",
            "-fPIC",
            "-shared",
            "-fvisibility=hidden",
        ]
        command += [f"-isystem{it}" for it in (*headers, sysconfig.get_path("include"))]
        command += [f"{SOURCE}/adapter.cpp", f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run([*command, "-ltorch_python", "-o", partial], check=True)
        partial.replace(adapter)
    return adapter
