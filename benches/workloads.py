"""The programs that `compare.py` times. Each returns a step, a count of turns, and steps a turn."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn


def fragmenting(scope):
    """Small results outlive large temporaries."""
    model, answers = nn.Sequential(nn.Linear(16, 1024), nn.ReLU(), nn.Linear(1024, 4)), []

    @torch.no_grad()
    def step():
        with scope():
            answers.append(model(torch.randn(256, 16)).argmax(1))
        return answers[-1]

    return step, 10, 100


def inference(scope, function):
    @torch.no_grad()
    def step():
        with scope():
            return function()

    return step


def large_activations(scope):
    """Each activation is above the size from which glibc maps and unmaps every block."""
    model = nn.Sequential(nn.Linear(128, 1024), nn.GELU(), nn.LayerNorm(1024), nn.Linear(1024, 128))
    x = torch.randn(10240, 128)
    return inference(scope, lambda: model(x)), 6, 2


def images(scope):
    """Normalise, clamp and flip 16x3x512x512."""
    batch, mean, spread = torch.rand(16, 3, 512, 512), torch.rand(3, 1, 1), torch.rand(3, 1, 1) + 1

    def prepare():
        return ((batch - mean) / spread).clamp(-0.2, 0.2).flip(-1)[:, 0, 0].clone()

    return inference(scope, prepare), 8, 3


def resnet50(scope):
    import timm

    model = timm.create_model("hf-hub:timm/resnet50.a1_in1k", pretrained=True).eval()
    batch = torch.randn(8, 3, 224, 224)
    return inference(scope, lambda: model(batch)), 6, 1


def minilm(scope):
    from transformers import AutoModel

    model, sizes = (
        AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"),
        random.Random(0),
    )

    def embed():
        ids = torch.randint(1000, 20000, (sizes.randint(1, 32), sizes.randint(8, 128)))
        return model(ids).last_hidden_state.mean(1)

    return inference(scope, embed), 12, 2


def mlp(scope):
    """784-128-64-10 with Adam, batch 1024."""
    model = nn.Sequential(
        nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)
    )
    optimizer, x, y = (
        torch.optim.Adam(model.parameters()),
        torch.randn(1024, 784),
        torch.randint(10, (1024,)),
    )

    def step():
        with scope():
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

    return step, 40, 10


def generate(scope):
    from transformers import AutoModelForCausalLM

    model, prompt = (
        AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"),
        torch.randint(20000, (4, 32)),
    )
    options = {"max_new_tokens": 16, "do_sample": False, "pad_token_id": 50256}

    def complete():
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)

    return inference(scope, complete), 8, 1


def eight_threads(scope):
    """Eight threads take requests in turn. glibc keeps a heap for each."""
    model = nn.Sequential(
        nn.Linear(64, 2048), nn.ReLU(), nn.Linear(2048, 256), nn.ReLU(), nn.Linear(256, 8)
    )
    workers, sizes = [ThreadPoolExecutor(1) for _ in range(8)], random.Random(0)
    serve = inference(scope, lambda: model(torch.randn(sizes.randint(256, 2048), 64)).mean(0))

    def step():
        workers.append(workers.pop(0))
        return workers[0].submit(serve).result()

    return step, 10, 8


def growing_sizes(scope):
    """Each temporary is larger than the last, and a result lands behind it."""
    sizes, results = itertools.count(33 << 18, 1 << 18), []

    def step():
        with scope():
            results.append(torch.ones(next(sizes))[: 1 << 17].clone())
        return results[-1]

    return step, 10, 6


def concatenating(scope):
    """One tensor grows by `cat`, 4 MiB at a time."""
    rows, joined = torch.randn(128, 8192), torch.empty(0, 8192)

    def step():
        nonlocal joined
        with scope():
            joined = torch.cat([joined, rows * 2])
        return joined[-1].clone()

    return step, 12, 4


def sparse_cache(scope):
    """Each request allocates a cache of 512 MiB, and writes a different hundredth of it."""
    places, x = random.Random(0), torch.randn(8, 256, 4096)

    def serve():
        cache, first = torch.empty(8, 4096, 4096), places.randrange(4000)
        cache[:, first : first + 40] = (x * 2).relu()[:, :40]
        return cache[:, first].clone()

    return inference(scope, serve), 10, 4


def random_sizes(scope):
    """Tensors of 1 KiB to 48 MiB replace one another at random."""
    choices, held = random.Random(0), [None] * 64

    def step():
        with scope():
            for _ in range(16):
                held[choices.randrange(64)] = torch.ones(int(2 ** choices.uniform(8, 23.6)))
        return torch.tensor([len(it) for it in held if it is not None])

    return step, 12, 8


def odd_sizes(scope):
    """A buffer fills with tensors that are just over a size class or a page."""
    buffer = []

    def step():
        with scope():
            buffer.extend(
                torch.ones(count) for count in (1025, 2049, 4097, 65537) for _ in range(8)
            )
        return buffer[-1]

    return step, 10, 10


def by_name(*functions):
    return {function.__name__.replace("_", "-"): function for function in functions}


USUAL = by_name(
    fragmenting, large_activations, images, resnet50, minilm, mlp, generate, eight_threads
)
# These are hard on a pool, and are here for their memory.
ADVERSE = by_name(growing_sizes, concatenating, sparse_cache, random_sizes, odd_sizes)
WORKLOADS = USUAL | ADVERSE
