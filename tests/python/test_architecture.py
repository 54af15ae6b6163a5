"""Imports point one way, from the upper layers to the lower, and form no circle."""

import graphlib
import re
from collections import defaultdict

import pytest
from imports import Crate, python_imports

from support import ROOT

# What each top-level folder of the crate may use.
MAY_USE = {
    "python": {"sys", "spill", "scope", "leaks", "profile", "pool", "budget", "os"},
    "handles": {"sys", "scope", "pool", "budget"},
    "sys": {"spill", "pool", "budget", "os"},
    "scope": {"budget"},
    "spill": {"budget", "os"},
    "leaks": {"budget"},
    "profile": set(),
    "pool": {"budget", "os"},
    "budget": set(),
    "os": set(),
}
# From the top down. The public modules are above them all.
PACKAGE_LAYERS = [
    "_cli",
    "_integrations",
    "_api",
    "_callbacks",
    "_errors",
    "_report",
    "_loader",
    "_lines",
    "_native",
]
MAY_USE_THE_C_API = [("python", "cpython"), ("sys",)]


def each_uses_those_after_it(layers):
    return {layer: set(layers[index + 1 :]) for index, layer in enumerate(layers)}


def wrong_way(imports, may_use, folder=()):
    """The imports between a folder's parts that `may_use` does not allow."""
    depth = len(folder)

    def part(module):
        return module[depth] if module[:depth] == folder and len(module) > depth else None

    return sorted(
        f"{'/'.join(user)} uses {'/'.join(used) or 'the root'}"
        for user, used in imports
        if part(user) and used[:depth] == folder and part(used) != part(user)
        if part(used) not in may_use.get(part(user), ())
    )


def circles(imports):
    """One circle for each folder whose files and subfolders form any."""
    graphs, found = defaultdict(lambda: defaultdict(set)), []
    for user, used in sorted(imports):
        user, used = (*user, "(itself)"), (*used, "(itself)")
        depth = next(n for n, (a, b) in enumerate(zip(user, used, strict=False)) if a != b)
        graphs[user[:depth]][user[depth]].add(used[depth])
    for folder, graph in graphs.items():
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            found.append(f"{'/'.join(folder)}: {' -> '.join(reversed(error.args[1]))}")
    return found


def crate_faults(crate):
    imports = {(user, used) for user, used in crate.imports() if user != ("lib",)}
    order = re.search(r"(`\w+`,\s+(//!\s+)?)+`\w+`\.", crate.files["python",].read_text())[0]
    extension = each_uses_those_after_it(re.findall(r"\w+", order))
    return wrong_way(imports, MAY_USE) + wrong_way(imports, extension, ("python",))


def package_faults(imports):
    may_use = each_uses_those_after_it(PACKAGE_LAYERS)
    public = {user[0] for user, _ in imports if user and not re.fullmatch(r"_[a-z]\w*", user[0])}
    return wrong_way(imports, may_use | dict.fromkeys(public, PACKAGE_LAYERS))


def c_api_users(crate):
    return [
        "/".join(module)
        for module in sorted(crate.files)
        if any(path[:2] == ("pyo3", "ffi") for path in crate.paths(module))
        and not any(module[: len(folder)] == folder for folder in MAY_USE_THE_C_API)
    ]


def undocumented_folders(crate):
    def is_documented(folder):
        return folder in crate.files and crate.files[folder].read_text().startswith("//! ")

    folders = {module[:-1] for module in crate.files if len(module) > 1}
    return sorted("/".join(folder) for folder in folders if not is_documented(folder))


@pytest.fixture(scope="module")
def crate():
    return Crate(ROOT / "src")


@pytest.fixture(scope="module")
def package():
    return python_imports(ROOT / "python" / "torcharena")


def test_rust_folders_use_only_the_layers_below_them(crate):
    assert (("sys", "allocator"), ("pool",)) in crate.imports()
    assert crate_faults(crate) == []


def test_rust_imports_form_no_circle(crate):
    assert circles(crate.imports()) == []


def test_only_cpython_and_sys_use_the_interpreters_c_api(crate):
    assert c_api_users(crate) == []


def test_each_rust_folder_says_what_it_is_for(crate):
    assert undocumented_folders(crate) == []


def test_python_modules_use_only_the_layers_below_them(package):
    assert (("_api", "blocks"), ("_loader", "extension")) in package
    assert package_faults(package) == []


def test_python_imports_form_no_circle(package):
    assert circles(package) == []


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_faults_planted_in_rust_are_found(tmp_path):
    files = {
        "budget/mod.rs": "//! Docs.\nfn f() { crate::pool::trim() } // crate::os::nothing",
        "pool/mod.rs": "pub(crate) use {heap::Heap, slabs::Slab};",
        "pool/heap.rs": "use super::{slabs::{self, Slab as Other}};",
        "pool/slabs.rs": "use super::Heap;",
        "python/mod.rs": "//! In this order: `block`,\n//! `host`, `cpython`.",
        "python/block.rs": "use crate::python::host;",
        "python/host.rs": "use pyo3::{ffi, prelude::*};\nfn f() { super::block::end() }",
        "python/cpython.rs": "use pyo3::ffi;",
        "python/unlisted.rs": "use super::cpython::Frame;",
    }
    crate = Crate(write(tmp_path, files))
    assert crate_faults(crate) == [
        "budget uses pool",
        "python/host uses python/block",
        "python/unlisted uses python/cpython",
    ]
    assert circles(crate.imports()) == [
        "pool: heap -> slabs -> heap",
        "python: block -> host -> block",
    ]
    assert c_api_users(crate) == ["python/host"] and undocumented_folders(crate) == ["pool"]


def test_faults_planted_in_python_are_found(tmp_path):
    files = {
        "__init__.py": "",
        "_errors.py": "if TYPE_CHECKING:\n from ._api.first import thing",
        "_lines.py": "import package._errors\nfrom . import arena",
        "_api/first.py": "from . import second",
        "_api/second.py": "def late():\n from .first import thing",
    }
    imports = python_imports(write(tmp_path / "package", files))
    assert package_faults(imports) == [
        "_errors uses _api/first",
        "_lines uses _errors",
        "_lines uses the root",
    ]
    assert circles(imports) == ["_api: first -> second -> first"]
