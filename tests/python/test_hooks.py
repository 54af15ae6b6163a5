"""The list of hooks is the whole truth about what is patched, and when."""

import json
import re
import sys
from fnmatch import fnmatchcase

import pytest

from support import ROOT, program, python, succeeds
from torcharena._cli.probes import PROBES
from torcharena._native import hooks

TARGETS = {name: targets for name, _, targets, _ in hooks()}
FEATURES = {name: set(features) for name, _, _, features in hooks()}
REFUSED = """
try:
    with {}:
        small, large = torch.ones(9), torch.ones(1 << 20)
except torch.OutOfMemoryError:
    pass
"""
# A program, the features that it uses, and the hooks that show among Python's attributes after it.
USES = {
    "arena": (
        "with arena(release='none'): keep(torch.ones(2))",
        {"arena"},
        {"tensor objects", "CUDA graphs"},
    ),
    "locals": (
        "with arena(): x = torch.ones(2)",
        {"arena", "releasing locals"},
        {"tensor objects", "CUDA graphs", "addresses"},
    ),
    "limit": (
        REFUSED.format("arena(limit='1MiB', release='none')"),
        {"arena", "limit"},
        {"tensor objects", "CUDA graphs", "threads", "modules"},
    ),
    "budget": (REFUSED.format("Budget('1MiB')"), {"Budget", "limit"}, {"threads", "modules"}),
    "release": ("release(torch.ones(2))", {"forced release"}, {"tensor methods", "CUDA graphs"}),
    "resource": ("Resource(1, int).close()", {"Resource"}, set()),
    "spill": (
        "with arena(limit='1MiB', spill=True, release='none'): pass",
        {"arena", "limit", "spill"},
        {"tensor objects", "CUDA graphs", "addresses", "threads"},
    ),
    "memory limit": ("set_memory_limit('1TiB')", {"memory limit"}, {"addresses"}),
    "snapshot": ("snapshot()", {"reporting"}, {"tensor methods"}),
    "trim": ("trim()", {"trim"}, {"CUDA graphs"}),
}


def patched_by(source, **environment):
    return json.loads(succeeds(python(ROOT / "tests/python/patches.py", source, **environment)))


def matches(names, targets):
    return any(fnmatchcase(name, target) for name in names for target in targets)


def test_importing_patches_nothing():
    assert patched_by("stats(); is_released(keep(torch.ones(2)))") == {
        "attributes": [],
        "native": 0,
    }


def test_arenas_that_are_off_patch_nothing():
    source = "with arena(limit=1, release='all'), Budget(1): torch.ones(9)"
    assert patched_by(source, TORCHARENA="off") == {"attributes": [], "native": 0}


@pytest.mark.parametrize("use", USES)
def test_a_feature_patches_what_the_list_says_and_nothing_else(use):
    source, features, visible = USES[use]
    patched = patched_by(source)
    assert all(FEATURES[hook] & features for hook in visible)
    allowed = [target for hook in visible for target in TARGETS[hook]]
    assert [names[0] for names in patched["attributes"] if not matches(names, allowed)] == []
    for hook in visible - {"CUDA graphs"}:  # which a CPU-only torch lacks
        assert any(matches(names, TARGETS[hook]) for names in patched["attributes"]), hook
    is_native = any("::" in TARGETS[hook][0] for hook in TARGETS if FEATURES[hook] & features)
    assert (patched["native"] > 0) == is_native


def test_a_patch_that_is_not_listed_would_be_seen():
    patched = patched_by("import threading; threading.Thread.join = print")
    assert [matches(names, ["threading.Thread.join"]) for names in patched["attributes"]] == [True]


def test_each_hook_has_a_probe_and_its_row_in_the_manual():
    page = (ROOT / "docs/in-your-process.md").read_text()
    rows = [line.strip("| ").split(" | ") for line in page.splitlines() if line.startswith("| **")]
    documented = [
        (name.strip("*"), purpose, re.findall("`(.*?)`", targets), features.split(", "))
        for name, purpose, targets, features in rows
    ]
    assert documented == hooks() and list(PROBES) == list(TARGETS)


def test_a_target_is_wrapped_once_even_if_its_installation_is_interrupted():
    source = """
        import threading
        from torcharena import Budget, arena
        from torcharena._hooks import threads

        def interrupt(owner, name, around, wrap=threads.wrap):
            wrap(owner, name, around)
            threads.wrap = wrap
            raise KeyboardInterrupt

        stock, threads.wrap = threading.Thread.start, interrupt
        try:
            with Budget(None):
                print("entered")
        except KeyboardInterrupt:
            pass
        with Budget(None), arena(limit="1GiB"):
            assert threading.Thread.start.__wrapped__ is stock
    """
    assert succeeds(program(source)) == ""


def test_a_first_use_imports_nothing_so_a_fork_finds_no_module_locked():
    source = """
        import sys, torch
        from torcharena import Budget, arena, own
        before = set(sys.modules)
        with Budget("1GiB"), arena(limit="1GiB", spill=True, profile=True), own(torch.ones(2)):
            pass
        print(*sys.modules.keys() - before, end="")
    """
    assert succeeds(program(source)) == ""


BREAKAGES = {
    "threads": "from multiprocessing.pool import Pool; del Pool._guarded_task_generation",
    "addresses": "import torch; torch._C._to_dlpack = lambda tensor: None",
}


@pytest.mark.parametrize(
    ("hook", "broken", "working"),
    [("threads", "arena(limit='1GiB')", "arena()"), ("addresses", "arena()", "Budget('1GiB')")],
)
def test_a_broken_hook_stops_only_the_features_that_need_it(hook, broken, working):
    source = f"""
        {BREAKAGES[hook]}
        import pytest, torch
        from torcharena import ArenaError, Budget, arena
        for _ in range(2):
            with pytest.raises(ArenaError, match="the hook .{hook}. cannot be installed"), {broken}:
                pass
            with {working} as block:
                torch.ones(9)
            assert block.stats.peak_bytes == 36
    """
    succeeds(program(source))


def test_doctor_names_a_broken_hook_and_probes_the_others(tmp_path):
    (tmp_path / "breakage.py").write_text(BREAKAGES["threads"])
    ended = python("-m", "torcharena", "doctor", "--json", "--import", "breakage", cwd=tmp_path)
    states = json.loads(ended.stdout)["hooks"]
    assert ended.returncode == 1 and list(states) == list(TARGETS)
    assert states["threads"] == "failed" and states["tensor methods"].startswith("works")


def test_a_subinterpreter_gets_a_clear_error():
    pytest.importorskip("_testcapi")
    inner = f"import sys; sys.path[:] = {sys.path}; import torcharena"
    ended = program(f"import _testcapi; _testcapi.run_in_subinterp({inner!r})")
    assert ended.returncode == 0 and "does not work in a subinterpreter" in ended.stderr
