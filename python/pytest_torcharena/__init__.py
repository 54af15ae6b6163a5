"""The pytest plugin. It is a package of its own so that, until asked, it does not import torch."""

import contextlib
from collections.abc import Generator
from typing import Any

import pytest

__all__: list[str] = []


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("torcharena").addoption(
        "--torcharena-leaks", action="store_true", help="treat every test as marked no_leaks"
    )


def pytest_configure(config: pytest.Config) -> None:
    for marker in (
        "no_leaks(stacks=False, suppress=()): fail if a tensor made by the test outlives it",
        "memory_limit(size): fail if the test's CPU tensors take more than this, such as '1GiB'",
    ):
        config.addinivalue_line("markers", marker)


def _blocks(item: pytest.Item) -> list[Any]:
    leaks, limit = item.get_closest_marker("no_leaks"), item.get_closest_marker("memory_limit")
    checks_leaks = leaks or item.config.getoption("torcharena_leaks")
    if not (checks_leaks or limit):
        return []
    from torcharena import arena, leak_check

    def limited(size: int | str) -> arena:
        return arena(item.name, limit=size, release="none")

    blocks: list[Any] = []
    if checks_leaks:
        blocks.append(leak_check(*leaks.args, **leaks.kwargs) if leaks else leak_check())
    if limit:
        blocks.append(limited(*limit.args, **limit.kwargs))
    return blocks


def _enter(item: pytest.Item) -> contextlib.ExitStack:
    """Not in the hook itself: an arena that a generator opens is idle while it is suspended."""
    stack = contextlib.ExitStack()
    for block in _blocks(item):
        stack.enter_context(block)
    return stack


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    __tracebackhide__ = True
    with _enter(item):
        return (yield)
