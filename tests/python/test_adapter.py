"""What must hold between the shim, its Rust declarations and the compiled adapters."""

import re
import subprocess
import sys

import abi3info
import pytest

from support import ROOT
from torcharena._loader import adapter, extension

# The sizes of the types that are told by name. A struct, an enum or an alias matches any type.
SIZES = {
    r"void|": 0,
    r"bool|u?int8_t|[iu]8": 1,
    r"u?int16_t|[iu]16": 2,
    r"int|c_int|u?int32_t|[iu]32": 4,
    r"size_t|u?int64_t|[iu](64|size)|.*[*&].*": 8,
}


def source(pattern):
    text = "\n".join(file.read_text() for file in (ROOT / "crates" / "torch").rglob(pattern))
    return re.sub(r"//.*", "", text)


def split(parameters):
    """At the commas that are in no brackets."""
    parameters, count = parameters.replace("->", ""), 1
    while count:
        parameters, count = re.subn(r"<[^<>]*>|\([^()]*\)|\[[^][]*]", "_", parameters)
    return [it.strip() for it in parameters.split(",") if it.strip()]


def sizes(types):
    return [
        next((size for names, size in SIZES.items() if re.fullmatch(names, it.strip())), None)
        for it in types
    ]


def definitions(cpp):
    """Each function's name, with the sizes of its result and parameters."""
    for result, name, parameters in re.findall(r"TA_API ([^(){};#]+?)\b(ta_\w+)\(([^{;]*)\)", cpp):
        yield name, sizes([result, *(re.sub(r"\s+\w+$", "", it) for it in split(parameters))])


def declarations(rust):
    nested = r"(?:[^()]|\([^()]*\))*"
    for name, parameters, result in re.findall(rf"fn (ta_\w+)\(({nested})\)([^;]*);", rust):
        types = [it.partition(":")[2] for it in split(parameters)]
        yield name, sizes(["".join(split(result)), *types])


def disagreements(cpp, rust):
    defined, declared = dict(definitions(cpp)), list(declarations(rust))
    assert defined and declared
    names = defined.keys() ^ dict(declared).keys()
    for name, ours in declared:
        theirs = defined.get(name, ours)
        pairs = zip(ours, theirs, strict=False)
        if len(ours) != len(theirs) or any(None not in it and it[0] != it[1] for it in pairs):
            names.add(name)
    return names


def test_rust_declares_each_function_of_the_shim_as_it_is_defined():
    assert disagreements(source("*.cpp"), source("*.rs")) == set()


@pytest.mark.parametrize(
    ("rust", "wrong"),
    [
        ("fn ta_f(pair: Pair<'_, A, B>, count: usize) -> bool;", set()),
        ("fn ta_g(pair: Pair, count: usize) -> bool;", {"ta_f", "ta_g"}),
        ("fn ta_f(pair: Pair) -> bool;", {"ta_f"}),
        ("fn ta_f(pair: Pair, count: u32) -> bool;", {"ta_f"}),
        ("fn ta_f(pair: Pair, count: usize);", {"ta_f"}),
    ],
)
def test_that_comparison_sees_names_counts_and_sizes(rust, wrong):
    cpp = "TA_API bool ta_f(const Pair<A, B>* pair,\n size_t count) noexcept { return g(pair); }"
    assert disagreements(cpp, rust) == wrong


def test_adapters_use_only_the_stable_abi_of_the_oldest_python():
    """That is what lets the wheels of all Pythons ship the same adapters."""
    files = set(adapter.SHIPPED.glob("*.so"))
    if sys.version_info[:2] == (3, 11):
        files.add(extension.adapter_file)
    if not files:
        pytest.skip("the only adapter was compiled for this Python alone")
    stable = {
        symbol.name
        for symbol, item in (abi3info.FUNCTIONS | abi3info.DATAS).items()
        if item.added.minor <= 11
    }
    for file in files:
        imports = subprocess.check_output(["nm", "--dynamic", "--undefined-only", file], text=True)
        used = set(re.findall(r" (_?Py\w+)", imports))
        assert used and used - stable == set(), file
