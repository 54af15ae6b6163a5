"""`torcharena doctor`: what is installed and loaded, what clashes, and whether it works."""

import importlib
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._loader import checks

RUNTIMES = {
    "C++ runtime": r"libstdc\+\+|libc\+\+(?!abi)",
    "OpenMP runtime": r"lib[gi]?omp5?(?![a-z])",
    "malloc": r"lib(tcmalloc|jemalloc|mimalloc|tbbmalloc_proxy|hoard|snmalloc)",
    "libtorch": r"libtorch_cpu",
    "libc10": r"libc10[-.]",
}
VARIABLES = (
    "TORCHARENA",
    "LD_PRELOAD",
    "LD_LIBRARY_PATH",
    "MALLOC_ARENA_MAX",
    "MALLOC_CHECK_",
    "MALLOC_CONF",
    "MKL_NUM_THREADS",
    "OMP_NUM_THREADS",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "THP_MEM_ALLOC_ENABLE",
)
LEAST_GPU_MEBIBYTES = 1000
MARKER = "torcharena doctor: "


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def _machine() -> dict[str, Any]:
    model = re.search(r"^model name\s*: (.*)", _read("/proc/cpuinfo"), re.MULTILINE)
    huge_pages = re.search(r"\[(\w+)\]", _read("/sys/kernel/mm/transparent_hugepage/enabled"))
    return {
        "python": f"{platform.python_version()} ({sys.executable})",
        "platform": platform.platform(),
        "cpu": f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores",
        "huge pages": huge_pages[1] if huge_pages else "not available",
        "environment": [f"{name}={os.environ[name]}" for name in VARIABLES if name in os.environ],
    }


def _libraries() -> dict[str, list[str]]:
    mappings = [line.split(maxsplit=5) for line in _read("/proc/self/maps").splitlines()]
    paths = sorted({fields[5] for fields in mappings if len(fields) == 6})
    found = {
        kind: [path for path in paths if re.match(pattern, os.path.basename(path))]
        for kind, pattern in RUNTIMES.items()
    }
    found["malloc"] = found["malloc"] or [path for path in paths if re.search(r"/libc[.-]", path)]
    return found


def _torch() -> dict[str, Any]:
    import torch

    gpus = [f"cuda:{n} {torch.cuda.get_device_name(n)}" for n in range(torch.cuda.device_count())]
    return {
        "torch": f"{torch.__version__} ({os.path.dirname(torch.__file__)})",
        "abi": "C++11" if torch.compiled_with_cxx11_abi() else "pre-C++11",
        "devices": [f"cpu ({torch.backends.cpu.get_cpu_capability()})", *gpus],
    }


def _adapter() -> dict[str, Any]:
    from .._loader import adapter, extension

    origin = "shipped" if extension.adapter_file.parent == adapter.SHIPPED else "compiled here"
    return {
        "torcharena": extension.native.VERSION,
        "built for torch": "{}.{}, C++11 ABI".format(*checks.torch_minor()),
        "adapter": f"{origin} ({extension.adapter_file})",
    }


def _hook(name: str, features: list[str]) -> dict[str, Any]:
    from . import probes

    try:
        probes.check(name)
    except probes.NotTried as reason:
        return {"hooks": {name: f"not tried, since {reason}"}}
    return {"hooks": {name: f"works, for {', '.join(features)}"}}


def _gpu() -> dict[str, Any]:
    import torch

    from .gpu.double import IS_DOUBLE

    if not torch.cuda.is_available():
        raise RuntimeError("torch finds no CUDA device")
    free, total = (size >> 20 for size in torch.cuda.mem_get_info())
    if free < LEAST_GPU_MEBIBYTES:
        raise RuntimeError(f"the checks need {LEAST_GPU_MEBIBYTES} MiB free, and it has {free}")
    facts = [
        f"{torch.cuda.get_device_name()}, {free} of {total} MiB free",
        f"CUDA {torch.version.cuda}, {torch.cuda.get_allocator_backend()} allocator",
    ]
    remark = "This is the test double, not a GPU. It computes nothing, so no speed is claimed."
    return {"gpu": facts + [remark] * IS_DOUBLE}


def _gpu_check(name: str) -> dict[str, Any]:
    from .gpu import checks

    return {"gpu checks": {name: f"passed: {checks.run(name)}"}}


def _gpu_timing() -> dict[str, Any]:
    from .gpu import timing

    return {"gpu timing": dict(timing.results())}


def probe(on_gpu: bool, imports: list[str]) -> None:
    """Runs in a process of its own, and reports after each step, since the next may crash."""

    def load(name: str) -> dict[str, Any]:
        importlib.import_module(name)
        return {}

    def tell(facts: dict[str, Any]) -> None:
        print(f"\n{MARKER}{json.dumps(facts)}", flush=True)

    def take(title: str, step: Callable[..., dict[str, Any]], *arguments: object) -> bool:
        tell({"step": title})
        try:
            tell(step(*arguments))
            return True
        except Exception as error:
            tell({"problem": f"{title} failed: {type(error).__name__}: {error}"})
            return False
        finally:
            tell(_libraries())

    def try_hooks() -> bool:
        from .._loader.extension import native

        hooks = [(name, features) for name, _, _, features in native.hooks()]
        tell({"hooks": {name: "failed" for name, _ in hooks}})
        results = [take(f"the hook {name!r}", _hook, name, features) for name, features in hooks]
        return all(results)

    def try_gpu() -> bool:
        from .gpu.checks import CHECKS

        if not take("the GPU", _gpu):
            return False
        tell({"gpu checks": dict.fromkeys(CHECKS, "failed")})
        results = [take(f"the check {name!r}", _gpu_check, name) for name in CHECKS]
        return take("the timing", _gpu_timing) and all(results)

    for name in imports:
        take(f"import {name}", load, name)
    take("torch", _torch)
    if take("adapter", _adapter) and (try_gpu() if on_gpu else try_hooks()):
        tell({"self-test": "passed"})
    tell({"step": "exit"})


def examine(imports: list[str], on_gpu: bool) -> dict[str, Any]:
    # Naming itself `torcharena` keeps the child from loading the extension as it starts.
    start = (
        "import sys; sys.argv[0] = 'torcharena'; "
        f"from torcharena._cli.doctor import probe; probe({on_gpu}, sys.argv[1:])"
    )
    command = [sys.executable, "-c", start, *imports]
    facts, problems, last_words = {**_machine(), "self-test": "failed", "step": "start"}, [], ""
    tables: dict[str, dict[str, str]] = {} if on_gpu else {"hooks": {}}
    # With arenas off, there would be nothing to probe.
    environment = os.environ | ({"TORCHARENA": "on"} if checks.setting() == "off" else {})
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        env=environment,
    ) as child:
        for line in child.stdout or ():
            if line.startswith(MARKER):
                facts.update(json.loads(line.removeprefix(MARKER)))
                for name in [name for name, it in facts.items() if isinstance(it, dict)]:
                    tables.setdefault(name, {}).update(facts.pop(name))
                problems += [facts.pop("problem")] if "problem" in facts else []
            elif line.startswith("torcharena: "):  # such as that it is compiling, which takes long
                print(line, end="", file=sys.stderr)
            else:
                last_words = line.strip() or last_words
    step = facts.pop("step")
    if child.returncode:
        problems.append(f"the process died with code {child.returncode} at {step}. {last_words}")
    for kind in RUNTIMES:
        if len(facts.get(kind, [])) > 1:
            problems.append(f"more than one {kind} is loaded: {', '.join(facts[kind])}")
    facts.update({**tables, "self-test": facts.pop("self-test")})
    return {**facts, "problems": problems}


def main(imports: list[str], as_json: bool, on_gpu: bool) -> int:
    facts = examine(imports, on_gpu)
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        for name, value in facts.items():
            if isinstance(value, dict):
                value = [f"{key:<18}{text}" for key, text in value.items()]
            values = (value or ["none"]) if isinstance(value, list) else [value]
            print(f"{name:<17}" + f"\n{'':<17}".join(values))
    return 1 if facts["problems"] else 0
