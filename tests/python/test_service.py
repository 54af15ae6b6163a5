"""Budgets in a running service: `examples/serve.py` under uvicorn, on loopback."""

import asyncio
import contextlib
import http.client
import json
import runpy
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import MIB, ROOT, mebibytes
from torcharena import Budget, is_released

fastapi = pytest.importorskip("fastapi")
uvicorn = pytest.importorskip("uvicorn")

ORDINARY, OVERSIZED = ["a b c", "d"], ["a b " * 128] * 16
ROUTES = ["/embed", "/similarity", "/centroid", "/bulk", "/stream"]


@contextlib.contextmanager
def running(app):
    """Gives a function that makes one request, and returns its status and its text."""

    def call(path, texts=None, method="POST"):
        with contextlib.closing(http.client.HTTPConnection(*address, timeout=120)) as connection:
            headers = {"content-type": "application/json"}
            connection.request(method, path, json.dumps({"texts": texts}), headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        address, serving = listener.getsockname(), pool.submit(server.run, [listener])
        try:
            yield call
        finally:
            server.should_exit = True
            serving.result()


def metrics(call):
    lines = call("/metrics", method="GET")[1].splitlines()
    return {it.rsplit(" ", 1)[0]: float(it.rsplit(" ", 1)[1]) for it in lines if it[0] != "#"}


def outcome(status, text):
    """A stream that was refused says so in its last line."""
    last = json.loads(text.splitlines()[-1])
    return last["status"] if isinstance(last, dict) else status


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(ROOT / "examples/serve.py"))


@pytest.fixture(scope="module")
def load(example, tmp_path_factory):
    from transformers import BertConfig, BertModel, BertTokenizer

    folder = tmp_path_factory.mktemp("tiny-bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcd"]
    BertTokenizer({word: it for it, word in enumerate(words)}).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=9, num_hidden_layers=1, **sizes)).save_pretrained(folder)
    return lambda: example["Embedder"](str(folder))


def test_the_middlewares_budgets_cover_every_route(example, load):
    with running(example["create_app"](load, "1MiB", "1GiB")) as call:
        assert json.loads(call("/embed", ORDINARY)[1]) == load()(ORDINARY).tolist()
        for route in ROUTES:
            assert [outcome(*call(route, it)) for it in (OVERSIZED, ORDINARY)] == [413, 200], route
        assert call("/embed", [])[0] == 422
        figures = metrics(call)
    assert figures['embed_refusals_total{status="413"}'] == len(ROUTES)
    assert figures["embed_live_bytes"] == 0 < figures["embed_peak_bytes"] <= MIB
    with running(example["create_app"](load, "1GiB", "1MiB")) as call:
        for route in ROUTES:
            assert [outcome(*call(route, it)) for it in (OVERSIZED, ORDINARY)] == [503, 200], route


def test_a_budget_holds_wherever_it_is_entered():
    from fastapi.responses import PlainTextResponse, StreamingResponse

    app, pool = fastapi.FastAPI(), ThreadPoolExecutor(1)

    def work():
        try:
            return f"{mebibytes(2).numel()} allowed"
        except torch.OutOfMemoryError:
            return "refused"

    @app.middleware("http")
    async def middleware(request, call_next):
        with Budget("1MiB" if request.url.path == "/middleware" else None):
            return await call_next(request)

    async def dependency():
        with Budget("1MiB"):
            yield

    def sync_handler():
        with Budget("1MiB"):
            return work()

    async def async_handler():
        with Budget("1MiB"):
            return await asyncio.wait_for(asyncio.to_thread(work), 60)

    async def thread_pool():
        return await asyncio.get_running_loop().run_in_executor(pool, Budget("1MiB").bind(work))

    def chunks():
        with Budget("1MiB"):
            yield ""
            yield work()

    async def async_chunks():
        with Budget("1MiB"):
            yield ""
            yield await asyncio.to_thread(work)

    handlers = {
        "/middleware": work,
        "/sync": sync_handler,
        "/async": async_handler,
        "/pool": thread_pool,
        "/stream": lambda: StreamingResponse(chunks()),
        "/async-stream": lambda: StreamingResponse(async_chunks()),
    }
    for path, handler in {**handlers, "/free": work}.items():
        app.post(path, response_class=PlainTextResponse)(handler)
    budgeted = [fastapi.Depends(dependency)]
    app.post("/dependency", response_class=PlainTextResponse, dependencies=budgeted)(work)
    with pool, running(app) as call:
        for path in [*handlers, "/dependency"]:
            assert call(path) == (200, "refused"), path
            assert "allowed" in call("/free")[1], path


def test_under_load_and_swaps_only_the_budgets_refuse(example, load):
    def load_and_note():
        weights.append(next((model := load()).parameters()))
        return model

    def client(number):
        seen = set()
        for turn in range(number, number + 200):
            texts = OVERSIZED if turn % 7 == 0 else ORDINARY
            status, text = call(route := ROUTES[turn % len(ROUTES)], texts)
            seen.add((texts is ORDINARY, result := outcome(status, text)))
            assert result != 200 or text == expected[route]
            if has_swapped.wait(0.2):
                break
        return seen

    weights, has_swapped = [], threading.Event()
    app = example["create_app"](load_and_note, "3MiB", "4MiB")
    with running(app) as call, ThreadPoolExecutor(32) as pool:
        expected = {route: call(route, ORDINARY)[1] for route in ROUTES}
        clients = [pool.submit(client, it) for it in range(32)]
        swaps = [call("/swap")[0] for _ in range(20)]
        has_swapped.set()
        seen = set().union(*(it.result() for it in clients))
        # The last response goes out just before its request ends.
        deadline = time.monotonic() + 30
        while (figures := metrics(call))["embed_live_bytes"] and time.monotonic() < deadline:
            time.sleep(0.01)
        assert list(map(is_released, weights)) == [True] * 20 + [False]
    assert swaps == [204] * 20 and is_released(weights[-1])
    assert seen - {(True, 503), (False, 503)} == {(True, 200), (False, 413)}
    assert figures["embed_live_bytes"] == 0 < figures["embed_peak_bytes"] <= 4 * MIB


@pytest.mark.slow
def test_minilm_finds_the_related_sentence(example):
    texts = ["The cat sleeps.", "A kitten is napping.", "Interest rates rose."]
    app = example["create_app"](lambda: example["Embedder"](example["MINILM"]), "64MiB", "512MiB")
    with running(app) as call:
        itself, related, unrelated = json.loads(call("/similarity", texts)[1])[0]
        assert call("/embed", ["word " * 300] * 64)[0] == 413
    assert itself == pytest.approx(1) and related > unrelated + 0.3
