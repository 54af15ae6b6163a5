"""The markers cover async tests, and blame a test for nothing that pytest holds."""

import pytest

from marked_suites import run_and_check_verdicts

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
        async def test_last_awaits_a_task(self): await asyncio.create_task(result())
        async def test_last_awaits_a_thread(self): await asyncio.to_thread(torch.ones, 1)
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
    def test_a_task_keeps_and_makes_state():
        async def task(): cache.extend([keep(torch.ones(1)), torch.nn.Linear(2, 2)])
        asyncio.run(task())
    def test_fails_by_a_loops_leak(): asyncio.run(leak_in_task())

    class TestCase(unittest.TestCase):
        def setUp(self): self.model = torch.nn.Linear(2, 2); self.y = self.model(torch.ones(2))[0]
        def test_set_up(self): pass
        def test_input_and_output(self): self.x = torch.ones(2); self.y = self.model(self.x).exp()
        def test_fails_by_a_saved_input(self): leak(); self.y = cache[-1] * self.model.bias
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
    def test_finalizer(request): x = torch.ones(1); request.addfinalizer(lambda: x.zero_())
    def test_what_tracing_leaves():
        torch.library.opcheck(torch.ops.aten.sin.default, (torch.ones(2),))
        with torch._subclasses.FakeTensorMode(): cache.append(torch.ones(1))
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


def test_each_test_gets_the_verdict_in_its_name(pytester):
    pytest.importorskip("anyio"), pytest.importorskip("pytest_asyncio")
    errors = run_and_check_verdicts(pytester, SUITE, count=43)
    assert errors == ["LeakError"] * 12 + ["OutOfMemoryError"] * 4
