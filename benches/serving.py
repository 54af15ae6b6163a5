"""`examples/serve.py` on loopback: its throughput against the same service without torcharena,
then its answers and memory under oversized requests and swaps. It fails if a budget did not hold.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import multiprocessing
import random
import runpy
import socket
import statistics
import sys
import time
import types
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples/serve.py"
MIB = 1 << 20
EACH, TOTAL = 64 * MIB, 80 * MIB
CLIENTS, SWAPS = 32, 20
MEAN_PAUSE_SECONDS = 0.5
ROUTES = ["/embed", "/similarity", "/centroid", "/bulk", "/stream"]
WORDS = ["the", "budget", "of", "a", "request", "follows", "its", "work", "to", "each", "thread"]
OVERSIZED = ["word " * 300] * 64
# Longer than the pool keeps idle pages.
IDLE_SECONDS = 4


class NoBudget(contextlib.nullcontext):
    stats = types.SimpleNamespace(live_bytes=0, peak_bytes=0, refusals=0)

    def __init__(self, limit, name=None):
        super().__init__()

    def bind(self, function):
        return function


class NotShared(contextlib.nullcontext):
    def borrow(self):
        return contextlib.nullcontext(self.enter_result)

    def replace(self, new):
        self.enter_result = new


def serve(listener, model, is_stock):
    import transformers
    import uvicorn

    transformers.logging.disable_progress_bar()
    if is_stock:  # the example's own code, in a process that never loads the extension
        names = {"Budget": NoBudget, "share": NotShared, "unscoped": contextlib.nullcontext}
        sys.modules["torcharena"] = types.SimpleNamespace(**names)
    example = runpy.run_path(str(EXAMPLE))
    name = model or example["MINILM"]
    app = example["create_app"](lambda: example["Embedder"](name), str(EACH), str(TOTAL))
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


@contextlib.contextmanager
def service(model, is_stock):
    """Gives the address. Requests wait in the socket's queue until the service has started."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        arguments, address = (listener, model, is_stock), listener.getsockname()
        process = multiprocessing.get_context("spawn").Process(target=serve, args=arguments)
        process.start()
    try:
        yield address
    finally:
        process.terminate()
        process.join()


def call(address, path, texts=None, method="POST"):
    with contextlib.closing(http.client.HTTPConnection(*address, timeout=600)) as connection:
        body = json.dumps({"texts": texts})
        connection.request(method, path, body, {"content-type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read().decode()


def status_of(address, route, texts):
    """A stream that was refused says so in its last line."""
    status, text = call(address, route, texts)
    last = text.splitlines()[-1]
    return json.loads(last)["status"] if last.startswith('{"status"') else status


def metrics(address):
    lines = call(address, "/metrics", method="GET")[1].splitlines()
    return {name: float(value) for name, value in (it.split() for it in lines if it[0] != "#")}


def ordinary(choices):
    lengths = [choices.randint(4, 24) for _ in range(choices.randint(1, 4))]
    return [" ".join(choices.choices(WORDS, k=length)) for length in lengths]


def throughput(address, clients, seed):
    """Requests a second. The same seed gives the same requests."""
    choices = random.Random(seed)
    requests = [(choices.choice(ROUTES), ordinary(choices)) for _ in range(3 * CLIENTS)]
    start = time.perf_counter()
    statuses = set(clients.map(lambda request: status_of(address, *request), requests))
    if statuses != {200}:
        sys.exit(f"ordinary requests alone got {sorted(statuses)}")
    return len(requests) / (time.perf_counter() - start)


def compare_throughput(ours, stock, clients, rounds):
    rates = {ours: [], stock: []}
    for seed in range(rounds + 1):
        # They take turns to go first, so that a slow spell of the machine falls on both.
        for address in (ours, stock) if seed % 2 else (stock, ours):
            rates[address].append(throughput(address, clients, seed))
    with_us, without = rates[ours][1:], rates[stock][1:]  # the first round warms up
    ratios = [a / b for a, b in zip(with_us, without, strict=True)]
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    print(
        f"throughput with torcharena / without: {middle:.2f}  (quartiles {low:.2f} to {high:.2f}; "
        f"{statistics.median(with_us):.0f} and {statistics.median(without):.0f} requests a second)",
        flush=True,
    )


def load_with_swaps(address, clients):
    """Counts the answers, by whether the request was ordinary and by status."""

    def client(number):
        choices, answers = random.Random(number), Counter()
        for turn in itertools.count(number):
            is_ordinary = turn % 16 != 0
            texts = ordinary(choices) if is_ordinary else OVERSIZED
            # A stream works in small batches, so nothing is too large for it.
            route = choices.choice(ROUTES if is_ordinary else ROUTES[:-1])
            answers[is_ordinary, status_of(address, route, texts)] += 1
            # Without a pause, the thread that loads the model would get almost no CPU time.
            if wait([swapping], choices.uniform(0, 2 * MEAN_PAUSE_SECONDS)).done:
                return answers

    with ThreadPoolExecutor(1) as operator:
        swapping = operator.submit(lambda: [call(address, "/swap")[0] for _ in range(SWAPS)])
        answers = sum(clients.map(client, range(CLIENTS)), Counter())
    if swapping.result() != [204] * SWAPS:
        sys.exit(f"the swaps got {swapping.result()}")
    return answers


def check_under_load(address, clients, loads):
    print(
        f"{CLIENTS} clients, and {SWAPS} swaps a load. Memory is read after {IDLE_SECONDS} s idle."
    )
    print("load  ordinary: 200   503  oversized: 413   503  peak / budget  resident MiB")
    for number in range(1, loads + 1):
        answers = load_with_swaps(address, clients)
        time.sleep(IDLE_SECONDS)
        figures = metrics(address)
        allowed = [(True, 200), (True, 503), (False, 413), (False, 503)]
        counts = [answers.pop(key, 0) for key in allowed]
        peak, resident = figures["embed_peak_bytes"], figures["process_resident_memory_bytes"]
        row = "{:4} {:14} {:5} {:15} {:5} {:14.3f} {:13.0f}"
        print(row.format(number, *counts, peak / TOTAL, resident / MIB), flush=True)
        if answers:
            sys.exit(f"other answers, by (is ordinary, status): {dict(answers)}")
        if peak > TOTAL or figures["embed_live_bytes"]:
            sys.exit(f"the shared budget peaked at {peak}, and holds {figures['embed_live_bytes']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a name on the hub, or a folder (default: MiniLM)")
    parser.add_argument("--rounds", type=int, default=15, help="of the comparison; 0 skips it")
    parser.add_argument("--loads", type=int, default=3, help="with oversized requests and swaps")
    options = parser.parse_args()
    if options.rounds < 0 or options.rounds == 1:
        parser.error("quartiles need at least 2 rounds")
    with service(options.model, is_stock=False) as ours, ThreadPoolExecutor(CLIENTS) as clients:
        if options.rounds:
            with service(options.model, is_stock=True) as stock:
                compare_throughput(ours, stock, clients, options.rounds)
        check_under_load(ours, clients, options.loads)


if __name__ == "__main__":
    main()
