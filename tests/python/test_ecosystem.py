"""Other people's code gives the same results inside arenas."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils.checkpoint import checkpoint

from support import (
    MIB,
    ROOT,
    isolated,
    mebibytes,
    python,
    same_bits,
    succeeds,
    tiny_llama,
    working_arenas,
)
from torcharena import Budget, ReleasedError, arena, is_released, keep, unscoped


def generate(scope):
    model, results = tiny_llama(), []
    for options in ({}, {"do_sample": True}, {"num_beams": 3}, {"cache_implementation": "static"}):
        with scope():
            tokens = model.generate(torch.randint(64, (2, 5)), max_new_tokens=6, **options)
            results.append(tokens.clone())
    return results


@torch.no_grad()
def decode_token_by_token(scope):
    model, cache, token, logits = tiny_llama(), None, torch.ones(1, 3, dtype=torch.long), []
    for _ in range(8):
        with scope():
            output = model(token, cache=cache, use_cache=True)
            cache, token = output.cache, output.logits[:, -1:].argmax(-1)
            logits.append(output.logits.clone())
    return logits


def timm_models(scope):
    import timm

    results = []
    for name in ("resnet10t", "test_vit"):
        model = timm.create_model(name, num_classes=3)
        for _ in range(2):
            with scope():
                output = model(torch.randn(2, 3, 160, 160))
                output.sum().backward()
        results += [*model.buffers(), *(parameter.grad for parameter in model.parameters())]
    return results


def metrics(scope):
    import torchmetrics as tm

    collection = tm.MetricCollection(
        [tm.Accuracy("binary"), tm.F1Score("binary"), tm.AUROC("binary")]
    )
    for _ in range(4):
        with scope():
            scores, truth = torch.rand(16), torch.randint(2, (16,))
            so_far = collection(scores, truth)
    return collection.compute().values()


def loader(method):
    def load(scope):
        totals = []
        with scope():
            samples = data.TensorDataset(torch.randn(32, 4))
            batches = data.DataLoader(
                samples, 4, True, num_workers=2, multiprocessing_context=method
            )
            for (batch,) in batches:
                with scope():
                    doubled = batch * 2
                    totals.append(keep(doubled.sum()))
        return totals

    load.__name__ = f"loader_{method}"
    return load


def gradients_with(forward):
    def train(scope):
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.GELU(), nn.Linear(8, 1))
        for _ in range(3):
            losses = []
            with scope():
                x = torch.randn(4, 8, requires_grad=True)
                losses.append(forward(model, x).float().sum())
            with scope():
                losses.pop().backward()
        return [parameter.grad for parameter in model.parameters()]

    train.__name__ = forward.__name__
    return train


@gradients_with
@torch.autocast("cpu")
def autocast(model, x):
    return model(x)


@gradients_with
def checkpointing(model, x):
    return checkpoint(model, x, use_reentrant=False) + checkpoint(model, x, use_reentrant=True)


def functional(scope):
    def loss(weight, x):
        with scope():
            hidden = (weight @ x).tanh()
            return hidden.square().sum()

    results, weight = [], torch.randn(3, 3)
    with scope():
        batch = torch.randn(5, 3)
        results.append(torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(weight, batch))
        results.append(torch.func.hessian(loss)(weight, batch[0]))
        results += torch.func.jvp(loss, (weight, batch[0]), (weight, batch[1]))
        results.append(torch.func.functionalize(loss)(weight, batch[0]))
    return results


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "job",
    [
        generate,
        decode_token_by_token,
        timm_models,
        metrics,
        loader("fork"),
        loader("spawn"),
        autocast,
        checkpointing,
        functional,
    ],
    ids=lambda job: job.__name__,
)
def test_the_results_are_the_same(job):
    def run(scope):
        torch.manual_seed(0)
        return job(scope)

    with working_arenas() as scope:
        assert same_bits(run(scope), run(contextlib.nullcontext))


def test_accelerate_finds_a_batch_size_that_fits():
    from accelerate import find_executable_batch_size

    @find_executable_batch_size(starting_batch_size=10)
    @arena(limit="6.5MiB")
    def train(batch_size):
        return mebibytes(batch_size).numel() * 4 // MIB

    assert train() == 6


@isolated
def test_the_profiler_sees_the_same_memory():
    def profile(block):
        with torch.profiler.profile(profile_memory=True) as profiler, block:
            mebibytes(1).exp()
        return {event.key: event.self_cpu_memory_usage for event in profiler.key_averages()}

    stock = profile(contextlib.nullcontext())
    assert profile(block := arena()) == stock and stock["aten::exp"] == MIB
    assert block.stats.peak_bytes >= 2 * MIB


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@isolated
def test_an_arena_around_compile_causes_no_recompile(backend):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.randn(2, 4)
    compiled = torch.compile(model, backend=backend)
    expected = compiled(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(3):
            with arena():
                output = compiled(x.clone())
                output.sum().backward()
                assert torch.equal(output, expected)
            assert is_released(output)
    with arena():
        first_compiled_inside = torch.compile(torch.sin, backend=backend)
        first_compiled_inside(x)
    assert torch.allclose(first_compiled_inside(x), x.sin())


@pytest.mark.parametrize("breaks", [False, True])
@isolated
def test_an_arena_inside_compile_does_nothing(breaks):
    @arena()
    def decorated(x):
        return x * 2

    def function(x):
        with arena("inner") as block:
            y = block.escape(keep(x + 1))
            if breaks:
                torch._dynamo.graph_break()
            with unscoped():
                z = decorated(y)
            local = z + 1
        return local

    compiled = torch.compile(function, backend="eager", fullgraph=not breaks)
    assert compiled(torch.ones(8)).tolist() == [5] * 8
    with torch.compiler.set_stance("fail_on_recompile"), arena():
        assert compiled(torch.ones(8)).tolist() == [5] * 8
    with pytest.raises(ReleasedError):
        function(torch.ones(8)) + 1


@isolated
def test_a_limit_inside_compile_holds_and_releases_nothing():
    made_outside = []

    def in_a_block(x, count):
        with arena(limit="64KiB"):
            local = x.repeat(count)
        return local.sum()

    def in_a_block_made_outside(x, count):
        with made_outside.pop():
            return x.repeat(count).sum()

    def in_a_budget(x, count):
        with Budget("64KiB"):
            return x.repeat(count).sum()

    class Limited(arena):
        def __init__(self):
            super().__init__(limit="64KiB")

    def in_a_subclass(x, count):
        with Limited():
            return x.repeat(count).sum()

    @arena(limit="64KiB")
    def decorated(x, count):
        return x.repeat(count).sum()

    for function in in_a_block, in_a_block_made_outside, in_a_budget, in_a_subclass, decorated:
        compiled = torch.compile(lambda *both: function(*both) + 1, backend="eager")
        made_outside[:] = [arena(limit="64KiB") for _ in range(2)]
        assert compiled(torch.ones(4), 2) == 9
        with pytest.raises(torch.OutOfMemoryError):
            compiled(torch.ones(4), 1 << 16)
        torch.compiler.reset()
    for function in in_a_block, decorated:
        with pytest.raises(Exception, match="limit cannot be compiled"):
            torch.compile(function, backend="eager", fullgraph=True)(torch.ones(4), 2)


def torchrun(*arguments, cwd=None):
    local = [
        "--master-addr=127.0.0.1",
        "--local-addr=127.0.0.1",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", *local]
    return python(*launch, *arguments, cwd=cwd, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")


def test_ddp_and_fsdp_train_to_the_same_bits():
    output = succeeds(torchrun(ROOT / "examples" / "distributed.py"))
    assert output.count("the same weights") == 4


def test_warnings_and_report_files_carry_the_rank(tmp_path):
    loop = "for _ in range(40):\n with arena(): seen.append(torch.ones(1 << 18))"
    (tmp_path / "job.py").write_text(
        f"import torch\nfrom torcharena import arena\nseen = []\n{loop}"
    )
    result = torchrun(
        "-m", "--", "torcharena", "run", "--json", "report.json", "job.py", cwd=tmp_path
    )
    succeeds(result)
    for rank in (0, 1):
        assert f"LeakWarning: [rank {rank}]" in result.stderr
        assert f'"rank": {rank}' in (tmp_path / f"report.rank{rank}.json").read_text()
