"""Training, and state that libraries make lazily, give the same bits with and without arenas."""

import contextlib
import gc
import itertools

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils import data

from support import same_bits, tiny_llama, working_arenas
from torcharena import is_released, keep

OPTIMIZERS = {
    "adam": lambda parameters: torch.optim.Adam(parameters, 0.01, amsgrad=True),
    "momentum": lambda parameters: torch.optim.SGD(parameters, torch.tensor(0.1), momentum=0.9),
}


def train(scope, optimizer, scales):
    torch.manual_seed(0)
    model = nn.Sequential(nn.LazyLinear(32), nn.LazyBatchNorm1d(), nn.Dropout(), nn.Linear(32, 4))
    optimizer = OPTIMIZERS[optimizer](model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    scaler, losses = torch.amp.GradScaler("cpu", growth_interval=2, enabled=scales), []
    for step in range(12):
        with scope():
            loss = nn.functional.cross_entropy(model(torch.randn(16, 8)), torch.randint(4, (16,)))
            scaler.scale(loss).backward()
            losses.append(keep(loss.detach()))
            if step % 2:  # gradients accumulate across two arenas
                scaler.step(optimizer), scaler.update(), schedule.step()
                optimizer.zero_grad()
    return [*losses, *model.state_dict().values()]


@pytest.mark.parametrize("options", [{}, {"release": "all"}, {"free_graphs": True}], ids=str)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("scales", [False, True])
def test_training_gives_the_same_bits(options, optimizer, scales):
    expected = train(contextlib.nullcontext, optimizer, scales)
    with working_arenas(**options) as scope:
        assert same_bits(train(scope, optimizer, scales), expected)


def calling(module, *shape):
    return lambda: module(torch.randn(shape))


def line_search(stack):
    model, x = nn.Linear(3, 3), torch.randn(2, 3)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)

    def closure():
        optimizer.zero_grad()
        (loss := model(x).pow(2).sum()).backward()
        return loss

    return lambda: optimizer.step(closure)


def autocast_cache(stack):
    stack.enter_context(torch.autocast("cpu"))
    return calling(nn.Linear(3, 3), 2, 3)


def parametrization_cache(stack):
    stack.enter_context(parametrize.cached())
    return calling(parametrizations.weight_norm(nn.Linear(3, 3)), 2, 3)


def converted_module(stack):
    norm = nn.BatchNorm1d(3)
    return lambda: norm.double()(torch.randn(2, 3).double())


def recurrent_weights(stack):
    cell = calling(parametrizations.weight_norm(nn.LSTM(3, 3), "weight_ih_l0"), 2, 1, 3)
    return lambda: cell()[0]


def sampler(stack):
    batches = iter(data.DataLoader(range(9), sampler=data.SubsetRandomSampler(torch.arange(9))))
    return lambda: next(batches)


def jagged(stack):
    values, offsets = torch.randn(4, 2), torch.tensor([0, 1, 4])
    return lambda: torch.nested.nested_tensor_from_jagged(values, offsets).sin().values()


def rotary(kind, **parameters):
    def make(stack):
        rope = {"rope_type": kind, "factor": 2.0, "rope_theta": 1e4, **parameters}
        model, lengths = (
            tiny_llama(rope_parameters=rope, max_position_embeddings=8),
            itertools.count(10),
        )
        return lambda: model(torch.randint(64, (1, next(lengths)))).logits

    return make


def key_value_cache(kind, **options):
    def make(stack):
        import transformers

        model = tiny_llama().requires_grad_(False)
        cache = getattr(transformers, kind)(config=model.config, **options)
        return lambda: model(torch.randint(64, (1, 3)), cache=cache).logits

    return make


LAZY_STATE = {
    **{make.__name__: make for make in (line_search, autocast_cache, parametrization_cache)},
    **{make.__name__: make for make in (converted_module, recurrent_weights, sampler, jagged)},
    "observer": lambda stack: calling(torch.ao.quantization.HistogramObserver(), 2, 3),
    "spectral_hook": lambda stack: calling(nn.utils.spectral_norm(nn.Linear(3, 3)), 2, 3),
    "spectral_buffer": lambda stack: calling(parametrizations.spectral_norm(nn.Linear(3, 3)), 2, 3),
    "pruning": lambda stack: calling(
        prune.random_unstructured(nn.Linear(3, 3), "weight", 0.5), 2, 3
    ),
    "distribution": lambda stack: torch.distributions.Bernoulli(logits=torch.randn(9)).sample,
    "dynamic_rotary": rotary("dynamic"),
    "long_rotary": rotary(
        "longrope",
        short_factor=[1.0] * 8,
        long_factor=[3.0] * 8,
        original_max_position_embeddings=4,
    ),
    "growing_cache": key_value_cache("DynamicCache"),
    "static_cache": key_value_cache("StaticCache", max_cache_len=16),
}


@pytest.mark.parametrize("name", LAZY_STATE)
def test_lazily_made_library_state_survives(name):
    def run(scope):
        torch.manual_seed(0)
        results = []
        with contextlib.ExitStack() as stack:
            step = LAZY_STATE[name](stack)
            for _ in range(3):
                with scope():
                    output = step()
                    results.append(output.detach().clone())
            del output
            return results, count_released()

    def count_released():
        return sum(is_released(it) for it in gc.get_objects() if issubclass(type(it), torch.Tensor))

    with working_arenas() as scope:
        (expected, before), (results, after) = run(contextlib.nullcontext), run(scope)
    assert same_bits(results, expected) and after <= before
