"""The pytest plugin. It is a package of its own so that, until asked, it does not import torch."""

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


def _enter(block: Any) -> None:
    """An arena that a generator opens itself is idle while that generator is suspended."""
    block.__enter__()


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    blocks = _blocks(item)
    for block in blocks:
        _enter(block)
    try:
        result = yield
    except BaseException as error:
        for block in reversed(blocks):
            block.__exit__(type(error), error, error.__traceback__)
        raise
    for block in reversed(blocks):
        block.__exit__(None, None, None)
    return result
