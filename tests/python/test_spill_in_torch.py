"""`spill=True` beside the other parts of torch that save, unpack or transform tensors."""

import pytest
import torch
from spilling import LIMIT, chain, check_same_when_spilled, gradients, moved, train
from torch import distributed, func, nn
from torch.autograd import forward_ad, graph
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from support import isolated, same_bits
from torcharena import arena, keep


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant):
    model, x = chain()

    def step():
        y = model[0](x)
        for layer in model[1:]:
            y = checkpoint(layer, y, use_reentrant=use_reentrant)
        y.square().mean().backward()
        return gradients(model)

    check_same_when_spilled(step, share=0.6)


def test_autocast():
    model, x = chain()

    def step():
        with torch.autocast("cpu"):
            loss = model(x).square().mean()
        loss.backward()
        return gradients(model)

    check_same_when_spilled(step)


def test_views_and_shared_storages():
    model, x = chain()

    def step():
        y = x
        for layer in model:
            y = layer[0](y)
            y[:, :8].sigmoid_()
            left, right = y.chunk(2, 1)
            pairs = torch.view_as_complex(right.unflatten(1, (16, 2)))
            squares = torch.view_as_real(pairs.conj() * pairs).flatten(1)
            y = torch.cat([left.t().sin().t(), squares.tanh()], 1)
        y.square().mean().backward()
        return gradients(model)

    check_same_when_spilled(step)


def test_a_retained_graph():
    model, x = chain()

    def step():
        loss = model(x).square().mean()
        for again in True, True, False:
            loss.backward(retain_graph=again)
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
        return gradients(model)

    check_same_when_spilled(step, passes=2)


def test_double_backward():
    model, x = chain()

    def step():
        slopes = torch.autograd.grad(
            model(x).square().mean(), model.parameters(), create_graph=True
        )
        sum(slope.square().sum() for slope in slopes).backward()
        return gradients(model)

    check_same_when_spilled(step, passes=2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_forward_mode():
    model, x = chain()

    def step():
        with forward_ad.dual_level():
            y = model(forward_ad.make_dual(x, torch.ones_like(x)))
            (slope,) = torch.autograd.grad(y.square().mean(), model[0][0].weight)
            return list(forward_ad.unpack_dual(slope))

    check_same_when_spilled(step, share=0.9)


@pytest.mark.parametrize("transform", ["grad", "vjp", "vmap of grad", "grad of grad"])
def test_function_transforms(transform):
    model, x = chain()
    weights = dict(model.named_parameters())

    def loss(weights, x=x):
        return func.functional_call(model, weights, x).square().mean()

    def slope(weights):
        return sum(it.square().sum() for it in func.grad(loss)(weights).values())

    steps = {
        "grad": lambda: func.grad(loss)(weights),
        "vjp": lambda: func.vjp(loss, weights)[1](torch.ones(()))[0],
        "vmap of grad": lambda: func.vmap(func.grad(loss), (None, 0))(weights, x.view(2, -1, 64)),
        "grad of grad": lambda: func.grad(slope)(weights),
    }
    check_same_when_spilled(lambda: [it.detach() for it in steps[transform]().values()])


def test_a_transform_stays_differentiable_from_outside():
    model, x = chain()

    def step():
        func.grad(lambda x: model(x).square().mean())(x).square().sum().backward()
        return gradients(model)

    check_same_when_spilled(step)


@isolated
def test_compiled_layers_and_compiled_autograd():
    model, x = chain()
    for layer in model:
        layer.compile(backend="aot_eager")
    check_same_when_spilled(lambda: train(model, x))

    model, x = chain()
    expected = train(model, x)
    with arena(limit=LIMIT, spill=True) as block:
        loss = keep(model(x).square().mean())
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert moved(block) and same_bits(gradients(model), expected)


def test_a_trace_does_not_take_a_saved_tensor_for_a_constant():
    def slope(x):
        return torch.autograd.grad((x * 2).sin().exp().sum(), x)[0]

    first, second = torch.randn(2, 1024).unbind()
    with arena(limit=LIMIT, spill=True):
        traced = make_fx(slope)(first.requires_grad_())
    assert torch.equal(traced(second.requires_grad_()), slope(second))


def test_a_dispatch_mode_sees_no_operator_of_ours():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args, kwargs=None):
            if operator is not torch.ops.aten.detach.default:
                seen.append(operator)
            return operator(*args, **(kwargs or {}))

    (model, x), runs = chain(), []
    for block in arena(), arena(limit=LIMIT, spill=True):
        runs.append(seen := [])
        with block, Recorder():
            train(model, x)
    assert moved(block) and runs[0] == runs[1]


def test_the_users_own_hooks_keep_their_tensors_and_the_rest_spill():
    model, x = chain()

    def step():
        with graph.saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float):
            y = model[:2](x)
        y = model[2](y)
        node, y = y.grad_fn, model[3:](y)
        node._raw_saved_result.register_hooks(torch.Tensor.half, torch.Tensor.float)
        y.square().mean().backward()
        return gradients(model)

    check_same_when_spilled(step, share=0.6)


@isolated
def test_distributed_data_parallel(tmp_path):
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    model, x = chain()
    model = nn.parallel.DistributedDataParallel(model)
    check_same_when_spilled(lambda: train(model, x), passes=2)
    distributed.destroy_process_group()
