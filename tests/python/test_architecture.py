"""Imports point one way, from the upper layers to the lower, and form no circle."""

import graphlib
import re
import tomllib
from collections import defaultdict

import pytest
from imports import Crate, python_imports

from support import ROOT

CRATES = {name: ROOT / "crates" / name / "src" for name in ("core", "torch", "python")}
CRATES["api"] = ROOT / "src"
# What each folder of the core may use. Cargo holds the crates themselves to their order.
MAY_USE = {
    "scope": {"budget"},
    "pager": {"pool", "budget", "os", "thresholds"},
    "spill": {"pager", "budget", "os", "thresholds"},
    "leaks": {"budget", "thresholds"},
    "profile": {"thresholds"},
    "pool": {"budget", "os", "thresholds"},
    "budget": {"thresholds"},
    "os": {"thresholds"},
}
# From the top down. The public modules are above them all.
PACKAGE_LAYERS = [
    "_startup",
    "_cli",
    "_integrations",
    "_api",
    "_callbacks",
    "_hooks",
    "_errors",
    "_report",
    "_loader",
    "_job",
    "_lines",
    "_native",
]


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


def crate_faults(crate, may_use):
    return wrong_way({it for it in crate.imports() if it[0] != ("lib",)}, may_use)


def layers_of(crate):
    """The order that its `lib.rs` states."""
    order = re.search(r"(`\w+`,\s+(//!\s+)?)+`\w+`\.", crate.files["lib",].read_text())[0]
    return each_uses_those_after_it(re.findall(r"\w+", order))


def package_faults(imports):
    may_use = each_uses_those_after_it(PACKAGE_LAYERS)
    public = {user[0] for user, _ in imports if user and not re.fullmatch(r"_[a-z]\w*", user[0])}
    return wrong_way(imports, may_use | dict.fromkeys(public, PACKAGE_LAYERS))


def c_api_users(crate):
    return [
        "/".join(module)
        for module in sorted(crate.files)
        if any(path[:2] == ("pyo3", "ffi") for path in crate.paths(module))
        and module[0] != "cpython"
    ]


def undocumented_folders(crate):
    def is_documented(folder):
        return folder in crate.files and crate.files[folder].read_text().startswith("//! ")

    folders = {module[:-1] for module in crate.files if len(module) > 1}
    return sorted("/".join(folder) for folder in folders if not is_documented(folder))


@pytest.fixture(scope="module")
def crates():
    return {name: Crate(folder) for name, folder in CRATES.items()}


@pytest.fixture(scope="module")
def package():
    return python_imports(ROOT / "python" / "torcharena")


def test_rust_folders_use_only_the_layers_below_them(crates):
    core, extension = crates["core"], crates["python"]
    assert (("pool",), ("budget", "charge")) in core.imports()
    assert (("limits", "payer"), ("arenas", "arena")) in extension.imports()
    assert crate_faults(core, MAY_USE) + crate_faults(extension, layers_of(extension)) == []


@pytest.mark.parametrize("name", CRATES)
def test_rust_imports_form_no_circle(crates, name):
    assert circles(crates[name].imports()) == []


def test_only_cpython_and_the_torch_crate_use_the_interpreters_c_api(crates):
    assert c_api_users(crates["python"]) + c_api_users(crates["api"]) == []


def test_the_core_depends_on_neither_libtorch_nor_python():
    packages = tomllib.loads((ROOT / "Cargo.lock").read_text())["package"]
    needs = {package["name"]: package.get("dependencies", []) for package in packages}
    assert "libc" in needs["torcharena-core"]
    assert not {"pyo3", "tch", "torch-sys", "torcharena-torch"} & set(needs["torcharena-core"])


@pytest.mark.parametrize("name", CRATES)
def test_each_rust_folder_says_what_it_is_for(crates, name):
    assert undocumented_folders(crates[name]) == []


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
    }
    core = Crate(write(tmp_path / "core", files))
    assert crate_faults(core, MAY_USE) == ["budget uses pool"]
    assert circles(core.imports()) == ["pool: heap -> slabs -> heap"]
    assert undocumented_folders(core) == ["pool"]

    files = {
        "lib.rs": "//! In this order: `block`,\n//! `host`, `cpython`.",
        "block.rs": "use crate::host;",
        "host.rs": "use pyo3::{ffi, prelude::*};\nfn f() { super::block::end() }",
        "cpython.rs": "use pyo3::ffi;",
        "unlisted.rs": "use super::cpython::Frame;",
    }
    extension = Crate(write(tmp_path / "extension", files))
    assert crate_faults(extension, layers_of(extension)) == [
        "host uses block",
        "unlisted uses cpython",
    ]
    assert circles(extension.imports()) == [": block -> host -> block"]
    assert c_api_users(extension) == ["host"]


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
