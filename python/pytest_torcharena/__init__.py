"""The pytest plugin. It is a package of its own so that, until asked, it does not import torch.

pytest loads it into every project, so it uses nothing that an old pytest or pluggy lacks.
"""

from __future__ import annotations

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


def _blocks(
    name: str, checks_leaks: bool, leaks: pytest.Mark | None, limit: pytest.Mark | None
) -> list[Any]:
    from torcharena import arena, leak_check

    def limited(size: int | str) -> arena:
        return arena(name, limit=size, release="none")

    blocks: list[Any] = []
    if checks_leaks:
        blocks.append(leak_check(*leaks.args, **leaks.kwargs) if leaks else leak_check())
    if limit:
        blocks.append(limited(*limit.args, **limit.kwargs))
    return blocks


@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, None]:
    """Wraps `runtest`, since before pluggy 1.1 a hook wrapper cannot fail a test by itself."""
    leaks, limit = item.get_closest_marker("no_leaks"), item.get_closest_marker("memory_limit")
    checks_leaks = bool(leaks or item.config.getoption("torcharena_leaks"))
    if not (checks_leaks or limit):
        yield
        return
    plain = item.runtest

    def checked() -> None:
        __tracebackhide__ = True
        with contextlib.ExitStack() as stack:
            for block in _blocks(item.name, checks_leaks, leaks, limit):
                stack.enter_context(block)
            plain()

    item.runtest = checked  # type: ignore[method-assign]
    yield
    item.runtest = plain  # type: ignore[method-assign]
