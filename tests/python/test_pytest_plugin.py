"""The markers cover async tests, and blame a test for nothing that pytest holds.

A test in the suite below whose name has `fails` must fail, one with `warns` must warn, and no other.
"""

import re

import pytest

SUITE = '''
    import asyncio, logging, sys, unittest, warnings, pytest, torch
    from torcharena import arena, keep, leak_check

    cache, setting = [], None
    limit = pytest.mark.memory_limit({"cpu": "1KiB", "cuda": "1GiB"})
    def leak(): cache.append(torch.ones(1))
    async def leak_in_task(): leak()
    async def result(): return torch.ones(1)

    @pytest.fixture
    def anyio_backend(): return "asyncio"

    class Async:
        async def test_clean(self):
            self.x, y = await asyncio.gather(result(), result())
            cache.append(keep(await asyncio.to_thread(torch.ones, 1)))
        async def test_fails_by_a_leak(self): await leak_in_task()
        async def test_fails_by_a_tasks_leak(self): await asyncio.gather(leak_in_task())
        @limit
        async def test_small(self): torch.ones(256)
        @limit
        async def test_fails_by_a_threads_size(self): await asyncio.to_thread(torch.ones, 257)
    @pytest.mark.anyio
    class TestAnyio(Async): pass
    @pytest.mark.asyncio
    class TestAsyncio(Async): pass
    class TestUnittest(Async, unittest.IsolatedAsyncioTestCase):
        def test_fails_though_sync(self): leak()

    @limit
    def test_fails_by_a_tasks_size(): asyncio.run(asyncio.to_thread(torch.ones, 257))
    def test_warns_of_a_task(): asyncio.run(leak_in_task())

    class TestCase(unittest.TestCase):
        def setUp(self): self.model = torch.nn.Linear(2, 2); self.y = self.model(torch.ones(2))[0]
        def test_set_up(self): pass
        def test_fails_if_others_hold_it_too(self): cache.append(self.y)
    class TestPlain:
        def teardown_method(self): assert self.x[0] == 1
        def test_attribute(self): self.x = [torch.ones(1)]
    def test_logging(caplog):
        logging.getLogger("app").warning("loss %s", torch.ones(()))
        try: x = torch.ones(2); x @ torch.ones(3)
        except RuntimeError: logging.exception("no")
        assert caplog.records[0].args[0] == 1
    def test_fails_though_logged(): leak(); logging.warning("%s", cache[-1])
    def test_raises():
        with pytest.raises(RuntimeError) as caught: torch.ones(2) @ torch.ones(3)
    def test_subtests(subtests):
        for n in range(2):
            with subtests.test(n=n): x = torch.ones(2)
    def test_recorded(recwarn, record_property, monkeypatch):
        warnings.warn(UserWarning(torch.ones(1)))
        record_property("loss", torch.ones(1))
        monkeypatch.setattr(sys.modules[__name__], "setting", torch.ones(1))
    @pytest.fixture(scope="module")
    def data(): return [torch.ones(999)]
    @limit
    def test_getfixturevalue(request): request.getfixturevalue("data")
    def test_fails_by_filling_a_fixture(data): data.append(torch.ones(1))
    def doc():
        """
        >>> x = torch.ones(2)
        >>> x
        tensor([1., 1.])
        """

    @pytest.fixture
    def checked():
        with leak_check(): yield
    @pytest.fixture
    async def limited():
        with arena(limit="1MiB"): yield
    @pytest.fixture
    def sound():
        with leak_check(): pass
        with arena(): yield
    def test_warns_of_a_check(checked): pass
    @pytest.mark.anyio
    async def test_warns_of_a_limit(limited): pass
    def test_sound(sound): pass
'''
RECORDER = """
    import gc, torch
    gc.freeze()  # so that a census walks what the tests made, and not what torch imported

    def pytest_runtest_logreport(report):
        if report.when == "call" or report.failed:
            print(f"\\nOUTCOME {report.nodeid} {report.outcome}")

    def pytest_warning_recorded(warning_message, nodeid):
        if warning_message.category.__name__ == "ArenaWarning":
            print(f"\\nWARNED {nodeid}")
"""


def test_each_test_gets_the_verdict_in_its_name(pytester):
    pytest.importorskip("anyio"), pytest.importorskip("pytest_asyncio")
    pytester.makepyfile(SUITE), pytester.makeconftest(RECORDER)
    flags = "--torcharena-leaks", "--doctest-modules", "--tb=short"
    output = pytester.runpytest_subprocess(*flags).stdout.str()
    outcomes = dict(re.findall(r"^OUTCOME (\S+) (\w+)", output, re.MULTILINE))
    assert len(outcomes) == 32
    assert outcomes == {name: "failed" if "fails" in name else "passed" for name in outcomes}
    warned = re.findall(r"^WARNED (\S+)", output, re.MULTILINE)
    assert warned == [name for name in outcomes if "warns" in name]
    errors = re.findall(r"^E +(?:\w+\.)*(\w+Error)", output, re.MULTILINE)
    assert sorted(errors) == ["LeakError"] * 10 + ["OutOfMemoryError"] * 4
