"""The pytest plugin. It is a package of its own so that, until asked, it does not import torch.

pytest loads it into every project, so it uses nothing that an old pytest or pluggy lacks.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest

__all__: list[str] = []

# Whether the body of a checked test is running.
_is_checking = False


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("torcharena").addoption(
        "--torcharena-leaks", action="store_true", help="treat every test as marked no_leaks"
    )


def pytest_configure(config: pytest.Config) -> None:
    for marker in (
        "no_leaks(stacks=False, suppress=()): fail if a tensor made by the test outlives it",
        "memory_limit(size): fail if the test's tensors take more than this: '1GiB' on each "
        "device, or a mapping such as {'cuda': '1GiB'}",
    ):
        config.addinivalue_line("markers", marker)


@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, None]:
    """Wraps the test, since before pluggy 1.1 a hook wrapper cannot fail one by itself."""
    global _is_checking
    leaks, limit = item.get_closest_marker("no_leaks"), item.get_closest_marker("memory_limit")
    if leaks is None and item.config.getoption("torcharena_leaks"):
        leaks = pytest.mark.no_leaks.mark
    if not (leaks or limit):
        yield
        return
    from ._checks import Checks

    with Checks(item, leaks, limit).installed():
        was_checking, _is_checking = _is_checking, True
        yield
        _is_checking = was_checking


@pytest.hookimpl(hookwrapper=True)
def pytest_fixture_setup(fixturedef: Any) -> Generator[None, object, None]:
    function = fixturedef.func
    yields = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
    before = _resumable_checks() if yields else Counter()
    with contextlib.ExitStack() as stack:
        if _is_checking:  # by `getfixturevalue`, and it is no more the test's than any other
            _enter_unscoped(stack)
        yield
    for line in _resumable_checks() - before if yields else ():
        from torcharena._callbacks.warn import warn_once

        text = (
            f"this block does not cover the tests that use the fixture {fixturedef.argname!r}, "
            "since it is suspended at the `yield`. Mark them with @pytest.mark.no_leaks or "
            "@pytest.mark.memory_limit(...)."
        )
        warn_once(text, line)


def _enter_unscoped(stack: contextlib.ExitStack) -> None:
    """A block that the hook entered itself would be suspended with it."""
    from torcharena import unscoped

    stack.enter_context(unscoped())


def _resumable_checks() -> Counter[Any]:
    if "torcharena._api" not in sys.modules:
        return Counter()
    from torcharena._loader.extension import native

    return Counter(native.resumable_checks())
