"""A sentence-embedding service with a memory budget for each request, one for all, and a hot swap.

    pip install --group serve
    python examples/serve.py --each 64MiB --total 512MiB
    curl localhost:8000/embed --json '{"texts": ["a budget follows its request"]}'

A request that passes its own budget gets 413. One that finds the shared budget full gets 503.
"""

import argparse
import asyncio
import json
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Annotated

import prometheus_client as prometheus
import torch
import uvicorn
from fastapi import Body, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import Field
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from transformers import AutoModel, AutoTokenizer

from torcharena import Budget, share, unscoped

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
STREAM_BATCH = 8

# A budget counts tensors, so the text that comes before them needs a bound of its own.
Text = Annotated[str, Field(max_length=10_000)]
Texts = Annotated[list[Text], Body(embed=True, min_length=1, max_length=1000)]


class Embedder(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(name).eval()
        # It is set up once, because changing it while other threads use it is an error.
        self.tokenizer = AutoTokenizer.from_pretrained(name).backend_tokenizer
        self.tokenizer.enable_padding()
        self.tokenizer.enable_truncation(256)

    @torch.inference_mode()
    def forward(self, texts: list[str]) -> torch.Tensor:
        encoded = self.tokenizer.encode_batch(texts)
        ids = torch.tensor([it.ids for it in encoded])
        mask = torch.tensor([it.attention_mask for it in encoded])
        hidden = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((hidden * mask[..., None]).sum(1))


class Metrics:
    def __init__(self, everyone: Budget) -> None:
        self.registry = prometheus.CollectorRegistry()
        ours = {"namespace": "embed", "registry": self.registry}
        prometheus.ProcessCollector(registry=self.registry)
        live = prometheus.Gauge("live_bytes", "Tensors of the requests in flight", **ours)
        live.set_function(lambda: everyone.stats.live_bytes)
        peak = prometheus.Gauge("peak_bytes", "The most that requests have held at once", **ours)
        peak.set_function(lambda: everyone.stats.peak_bytes)
        sizes = [4**power << 10 for power in range(2, 11)]
        self.request_peak = prometheus.Histogram(
            "request_peak_bytes", "The most that a request held", buckets=sizes, **ours
        )
        self.refusals = prometheus.Counter("refusals", "Refused requests", ["status"], **ours)
        self.swaps = prometheus.Counter("swaps", "Models swapped in", **ours)


class Budgeted:
    """Middleware. It covers dependencies, handlers, their threads, and a streamed response."""

    def __init__(self, app: ASGIApp, each: str, everyone: Budget, metrics: Metrics) -> None:
        self.app, self.each, self.everyone, self.metrics = app, each, everyone, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        own = scope.setdefault("state", {})["budget"] = Budget(self.each, name="request")
        has_started = False

        async def send_and_note(message: Message) -> None:
            nonlocal has_started
            has_started = True
            await send(message)

        # The `try` is outside, because leaving a budget frees what the failed calls still hold.
        try:
            with self.everyone, own:
                await self.app(scope, receive, send_and_note)
        except torch.OutOfMemoryError:
            if own.stats.refusals:
                status, headers, detail = 413, {}, f"a request may use {self.each}"
            else:
                status, headers, detail = 503, {"Retry-After": "1"}, "the service is full"
            self.metrics.refusals.labels(status).inc()
            refusal = JSONResponse({"status": status, "detail": detail}, status, headers)
            if has_started:  # a stream's status has gone out, so its last line tells
                await send({"type": "http.response.body", "body": bytes(refusal.body) + b"\n"})
            else:
                await refusal(scope, receive, send)
        finally:
            if own.stats.peak_bytes:
                self.metrics.request_peak.observe(own.stats.peak_bytes)


def create_app(load: Callable[[], torch.nn.Module], each: str, total: str) -> FastAPI:
    everyone = Budget(total, name="everyone")
    metrics, served = Metrics(everyone), share(load())
    bulk_pool, loading = ThreadPoolExecutor(1), threading.Lock()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with served, bulk_pool:
            yield

    app = FastAPI(title="Embeddings", lifespan=lifespan)
    app.add_middleware(Budgeted, each=each, everyone=everyone, metrics=metrics)

    def embeddings(texts: Texts) -> torch.Tensor:
        # The thread that computes is the one to borrow, since it outlives a cancelled request.
        with served.borrow() as model:
            return model(texts)

    @app.post("/embed")
    def embed(texts: Texts) -> list[list[float]]:
        return embeddings(texts).tolist()

    @app.post("/similarity")
    async def similarity(
        vectors: Annotated[torch.Tensor, Depends(embeddings)],
    ) -> list[list[float]]:
        return (vectors @ vectors.T).tolist()

    @app.post("/centroid")
    async def centroid(texts: Texts) -> list[float]:
        vectors = await asyncio.wait_for(asyncio.to_thread(embeddings, texts), timeout=60)
        return vectors.mean(0).tolist()

    @app.post("/bulk")
    async def bulk(texts: Texts, request: Request) -> list[list[float]]:
        """As /embed, one request at a time. The job may outlive a cancelled one, hence `bind`."""
        job = everyone.bind(request.state.budget.bind(embeddings))
        return (await asyncio.wrap_future(bulk_pool.submit(job, texts))).tolist()

    @app.post("/stream")
    def stream(texts: Texts) -> StreamingResponse:
        """A line for each text, all from one version of the model."""

        def lines() -> Iterator[str]:
            with served.borrow() as model:
                for start in range(0, len(texts), STREAM_BATCH):
                    vectors = model(texts[start : start + STREAM_BATCH]).tolist()
                    yield "".join(json.dumps(vector) + "\n" for vector in vectors)

        return StreamingResponse(lines(), media_type="application/x-ndjson")

    @app.post("/swap", status_code=204)
    def swap() -> None:
        """Loads the model afresh. Requests in flight finish on the old one."""
        # The weights are no request's. A budget with no limit puts them in the pool, which gives
        # their pages back when they close.
        with loading, unscoped(), Budget(None):
            served.replace(load())
        metrics.swaps.inc()

    @app.get("/metrics")
    async def scrape() -> Response:
        text = prometheus.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    return app


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=MINILM, help="a name on the hub, or a folder")
    parser.add_argument("--each", default="64MiB", help="the budget of one request")
    parser.add_argument("--total", default="512MiB", help="the budget of all requests together")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    try:
        Budget(options.each), Budget(options.total)
    except ValueError as error:
        parser.error(str(error))
    app = create_app(lambda: Embedder(options.model), options.each, options.total)
    uvicorn.run(app, host="127.0.0.1", port=options.port, access_log=False)


if __name__ == "__main__":
    main()
