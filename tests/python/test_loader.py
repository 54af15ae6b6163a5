"""Choosing, compiling, trying and caching an adapter, and each way in which that fails.

A real compile takes half a minute, so a script stands in for the compiler and hands over this
process's adapter. `make setup` and `make test-install` run the real one.
"""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import torcharena
from support import python, succeeds
from torcharena._loader import cache, checks, extension

MINOR = "{}.{}".format(*checks.torch_minor())
COPY = f'cp {extension.adapter_file} "$output"'


class Machine:
    """A copy of the package that ships no adapter, an empty cache, and a scripted compiler."""

    def __init__(self, folder):
        self.folder, self.cache, self.package = folder, folder / "cache", folder / "torcharena"
        original = Path(torcharena.__file__).parent
        shutil.copytree(original, self.package, ignore=shutil.ignore_patterns("adapters"))
        self.compiler_does(COPY)

    def compiler_does(self, commands):
        script = self.folder / "compiler"
        find_output = 'while [ "$1" != -o ]; do shift; done; output=$2'
        script.write_text(f"#!/bin/sh\necho >>{script}.calls\n{find_output}\n{commands}\n")
        script.chmod(0o755)

    def altered(self, definition):
        """Commands that make an adapter with one function replaced."""
        (self.folder / "altered.c").write_text(f"#include <stdlib.h>\n{definition}\n")
        sources = f"{self.folder}/altered.c -Wl,--no-as-needed {extension.adapter_file}"
        return f'cc -shared -fPIC {sources} -o "$output"'

    def ship(self, minor=MINOR, commands=COPY):
        shipped = self.package / "_loader" / "adapters" / f"torch-{minor}.so"
        shipped.parent.mkdir(exist_ok=True)
        subprocess.run(commands, shell=True, check=True, env={**os.environ, "output": shipped})
        return shipped

    @property
    def compiles(self):
        calls = self.folder / "compiler.calls"
        return len(calls.read_text()) if calls.exists() else 0

    @property
    def cached(self):
        return list(self.cache.rglob("*.so"))

    def python(self, *arguments, **changes):
        folders = {"PYTHONPATH": self.folder, "TORCHARENA_CACHE": self.cache}
        variables = {**folders, "CXX": self.folder / "compiler", **changes}
        return python(*arguments, **{name: str(value) for name, value in variables.items()})

    def load(self, before="", **changes):
        report = (
            "from torcharena._loader.extension import adapter_file; print(adapter_file, end='')"
        )
        return self.python("-c", f"{before}\n{report}", **changes)

    def refusal(self, before="", **changes):
        result = self.load(before, **changes)
        assert result.returncode == 1 and "\nImportError: torcharena" in result.stderr
        return result.stderr.partition("\nImportError: torcharena")[2]


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def torch_says(version):
    return f"import torch; torch.__version__ = {version!r}"


def together(count, machine, commands):
    """The compiler goes on only once all the other processes are waiting for its lock."""
    waiting = f'grep -c -e "-> FLOCK.*:$(stat -c %i {machine.cache}/*.lock) " /proc/locks'
    wait = f'for _ in $(seq 2000); do [ "$({waiting})" = {count - 1} ] && break; sleep 0.1; done'
    machine.compiler_does(f"{wait}\n{commands}")
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: machine.load(), range(count)))


def test_eight_ranks_compile_once_and_later_imports_are_silent(machine):
    ranks = together(8, machine, COPY)
    assert machine.compiles == 1 and {Path(succeeds(it)) for it in ranks} == set(machine.cached)
    assert sum("compiling an adapter for torch" in it.stderr for it in ranks) == 1
    later = machine.load(CXX="/nonexistent")
    assert Path(succeeds(later)) in machine.cached and later.stderr == ""


def test_ranks_share_one_failure_and_the_next_import_tries_again(machine):
    ranks = together(3, machine, "echo half >$output; echo 'error: too old' >&2; exit 1")
    assert machine.compiles == 1 and all("error: too old" in it.stderr for it in ranks)
    machine.compiler_does(COPY)
    succeeds(machine.load())


def test_a_release_takes_the_shipped_adapter_and_needs_no_cache(machine):
    shipped = machine.ship()
    result = machine.load(torch_says(f"{MINOR}.7+cpu"), TORCHARENA_CACHE="/dev/null/cache")
    assert Path(succeeds(result)) == shipped and machine.compiles == 0


@pytest.mark.parametrize(
    "version",
    [f"{MINOR}.0.dev20260101+cu130", f"{MINOR}.0a0+git1234", f"{MINOR}.0+vendor", "2.99.0"],
)
def test_any_other_torch_needs_a_compiler_and_is_told_so(machine, version):
    machine.ship(), machine.ship("2.98")
    error = machine.refusal(torch_says(version), CXX="no-such-compiler")
    assert version in error and "'no-such-compiler' does not start" in error and "CXX" in error


def test_an_edit_to_the_shim_or_another_build_of_torch_has_another_entry(machine):
    script = f"""
import pathlib, sys, torch
sys.argv[0] = "torcharena"  # the command line starts without an adapter
from torcharena._loader import cache, compiler
print(cache.entry(), cache.entry())
for file in compiler.FLAGS, *compiler.SOURCES.iterdir():
    assert file.is_relative_to({str(machine.folder)!r})
    file.write_text(file.read_text() + " ")
    print(cache.entry())
torch.version.git_version = "another"
print(cache.entry())
"""
    first, *entries = succeeds(machine.python("-c", script)).split()
    assert first == entries[0] and len(set(entries)) == len(entries) > 5


def test_a_failed_compile_shows_the_compilers_own_error(machine):
    error = machine.refusal(CXX="c++ -include no-such-header.h")
    assert "the compiler failed" in error and "error: no-such-header.h" in error


def test_missing_python_headers_are_named(machine):
    without = "import sysconfig, torch; sysconfig.get_path = lambda name: '/nonexistent'"
    assert "Python.h is not in /nonexistent" in machine.refusal(without)


def test_a_home_that_cannot_be_written_names_the_way_out(machine):
    error = machine.refusal(HOME="/dev/null", XDG_CACHE_HOME="relative", TORCHARENA_CACHE="")
    assert "/dev/null/.cache/torcharena cannot be written" in error and "TORCHARENA_CACHE" in error


CUTS_NO_GRAPH = "const char* ta_edge_attach() { return 0; }"
OTHER_VERSION = "void ta_torch_version(unsigned* it) { it[0] = 2, it[1] = 3; }"


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        (CUTS_NO_GRAPH, "backward through a freed graph raises"),
        (OTHER_VERSION, "compiled for torch 2.3"),
        ("void ta_entomb() { abort(); }", "code -6"),
    ],
)
def test_an_adapter_that_fails_its_trial_is_not_cached(machine, definition, cause):
    machine.compiler_does(machine.altered(definition))
    # The trial must not inherit a setting that would leave it nothing to test.
    error = machine.refusal(TORCHARENA="off")
    assert "failed its self-test" in error and cause in error and machine.cached == []


def test_a_torch_that_breaks_an_assumption_is_refused_and_a_retry_does_not_compile(machine):
    change = machine.folder / "sitecustomize.py"
    change.write_text("import torch; torch.Tensor._cdata = 0")
    assert "the native tensor follows the object's header" in machine.refusal()
    change.unlink()
    assert Path(succeeds(machine.load())) in machine.cached and machine.compiles == 1


def test_a_sitecustomize_that_imports_the_package_starts_no_second_build(machine):
    (machine.folder / "sitecustomize.py").write_text("import torcharena")
    assert Path(succeeds(machine.load())) in machine.cached and machine.compiles == 1


def test_a_damaged_cache_is_refused_and_the_remedy_repairs_it(machine):
    entry = Path(succeeds(machine.python("-m", "torcharena", "build-adapter")).strip())
    entry.write_bytes(entry.read_bytes()[:5000])  # loading this would be a bus error
    error = machine.refusal()
    assert f"{entry} is damaged" in error
    succeeds(machine.python(*error.partition(sys.executable)[2].split()))
    assert Path(succeeds(machine.load())) == entry and machine.compiles == 2


@pytest.mark.parametrize("damage", [lambda it: b"", lambda it: it[:50] + b"?" + it[51:]])
def test_any_change_to_a_sealed_file_is_damage(tmp_path, damage):
    file = tmp_path / "adapter.so"
    file.write_bytes(bytes(100))
    cache.seal(file)
    assert cache.verified(file) == file
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ImportError, match="damaged"):
        cache.verified(file)


@pytest.mark.parametrize(
    ("definition", "cause"),
    [(CUTS_NO_GRAPH, "backward through a freed graph"), (OTHER_VERSION, "compiled for torch 2.3")],
)
def test_doctor_catches_a_wrong_shipped_adapter(machine, definition, cause):
    machine.ship(commands=machine.altered(definition))
    result = machine.python("-m", "torcharena", "doctor", "--json")
    facts = json.loads(result.stdout)
    assert result.returncode == 1 and facts["self-test"] == "failed"
    assert [cause in problem for problem in facts["problems"]] == [True]


def test_the_command_compiles_over_a_shipped_adapter_only_when_forced(machine):
    shipped, command = machine.ship(), ["-m", "torcharena", "build-adapter"]
    assert succeeds(machine.python(*command)) == f"{shipped}\n" and machine.compiles == 0
    failed = machine.python(*command, "--force", CXX="no-such-compiler")
    assert failed.returncode == 2 and "Traceback" not in failed.stderr
    forced = succeeds(machine.python(*command, "--force")).strip()
    facts = json.loads(succeeds(machine.python("-m", "torcharena", "doctor", "--json")))
    assert facts["adapter"] == f"compiled here ({forced})"


def test_doctor_says_that_it_is_compiling_and_keeps_its_json_clean(machine):
    result = machine.python("-m", "torcharena", "doctor", "--json")
    assert json.loads(succeeds(result))["problems"] == [] and "compiling" in result.stderr
