"""What autograd has saved behaves under `spill=True` as it does without."""

import functools
import re
import weakref

import pytest
import torch
from spilling import DEPTH, LIMIT, leaf, moved, push_everything_out

from support import MIB, mebibytes, same_bits
from torcharena import arena, keep


def test_a_change_in_place_raises_as_it_does_without_spill():
    def message(block, saves):
        with block:
            y = leaf() * 2
            y, loss = saves(y)
            y.add_(1)
            del y
            torch.empty(4 * MIB + MIB // 2 + MIB, dtype=torch.uint8)
            with pytest.raises(RuntimeError) as raised:
                loss.backward()
        return re.sub(r"output 0 of \w+| Hint.*", "", str(raised.value))

    for saves in (lambda y: (y, y.sin().sum())), (lambda y: (y := y.exp(), y.sum())):
        block = arena(limit=LIMIT, spill=True)
        assert message(block, saves) == message(arena(), saves)
        assert MIB <= moved(block) <= 2 * MIB  # the leaf can move too


def test_a_change_that_autograd_cannot_see_is_not_lost_when_the_tensor_moves_again():
    x = leaf()
    with arena(limit=LIMIT, spill=True) as block:
        node = x.exp().grad_fn
        push_everything_out()
        node._saved_result.data.fill_(3)
        push_everything_out()
        assert node._saved_result.eq(3).all() and moved(block) == 2 * MIB


def test_backward_uses_the_data_that_a_saved_tensor_was_given_later():
    x = leaf()
    with arena(limit=LIMIT, spill=True):
        y = x * 1
        loss, alive = y.sin().sum(), weakref.ref(y)
        y.data = torch.zeros_like(y)
        del y
        loss.backward()
        assert x.grad.eq(1).all() and alive() is None


@pytest.mark.parametrize(
    "change",
    [
        lambda it: it.set_(torch.full_like(it, 5.0)),
        lambda it: torch.ops.aten.set_.source_Tensor(it, torch.full_like(it, 5.0)),
        lambda it: it.as_strided_(it.shape, [0], 1),
        lambda it: it.add_(1),
    ],
)
def test_backward_sees_a_change_under_a_preserved_version(change):
    def gradient(block):
        x = torch.linspace(0, 1, MIB // 4, requires_grad=True)
        with block:
            y = x * 2
            loss = y.sin().sum()
            with torch.no_grad(), torch.autograd._unsafe_preserve_version_counter(y):
                change(y)
            del y
            loss.backward()
        return x.grad

    assert torch.equal(gradient(arena(limit=LIMIT, spill=True)), gradient(arena()))


def test_a_tensor_with_new_data_is_not_kept_for_another_tensors_graph():
    x = leaf()
    with arena(limit=LIMIT, spill=True) as block:
        lasting = (x * 2).sin().sum()
        before = block.stats.live_bytes
        y = x * 2
        y.retain_grad()
        y.data = y.data.sign()
        node = y.grad_fn  # it refers to `y` weakly
        del y
        assert block.stats.live_bytes < before + MIB and node and lasting.grad_fn


def test_a_node_gives_its_saved_tensors_in_and_after_the_block():
    x = leaf()
    with arena(limit=LIMIT, spill=True) as block:
        y = x * 2
        node = y.sin().grad_fn
        assert node._saved_self is y
        del y
        push_everything_out()
        assert torch.equal(node._saved_self, x * 2) and node._saved_self.grad_fn is not None
        push_everything_out()
        assert torch.equal(node._raw_saved_self.data, x * 2)
        push_everything_out()
    assert moved(block) == 3 * MIB and torch.equal(node._saved_self, x * 2)


def test_a_python_function_gets_back_what_it_saved_with_its_class_and_attributes():
    class Marked(torch.Tensor):
        pass

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight, *factors):
            ctx.save_for_backward(weight, *factors)
            return weight * factors[0]

        @staticmethod
        def backward(ctx, gradient):
            saved_weight, plain, marked = ctx.saved_tensors
            seen.extend([saved_weight is weight, plain.scale, type(marked)])
            return gradient * plain, None, None

    weight, seen = torch.nn.Parameter(leaf()), []
    with arena(limit=LIMIT, spill=True) as block:
        plain = mebibytes(1) * 5
        loss = Product.apply(weight, plain, torch.ones(1024).as_subclass(Marked)).sum()
        plain.scale = 7
        del plain
        push_everything_out()
        loss.backward()
    assert seen == [True, 7, Marked] and weight.grad.eq(5).all() and moved(block) >= MIB


@pytest.mark.parametrize("moves", [False, True])
def test_a_python_function_gets_one_object_for_each_that_it_saved(moves):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, left, right):
            ctx.save_for_backward(left, right)
            return (left * right).sum()

        @staticmethod
        def backward(ctx, gradient):
            assert ctx.saved_tensors[0] is ctx.saved_tensors[1]
            ctx.saved_tensors[0].data = ctx.saved_tensors[0].data * 2
            return gradient * ctx.saved_tensors[1], None

    x = leaf()
    with arena(limit=LIMIT, spill=True) as block:
        y = x * 1
        loss = Square.apply(y, y)
        del y
        if moves:
            push_everything_out()
        loss.backward()
    assert torch.equal(x.grad, x * 2) and bool(moved(block)) == moves


def test_a_retained_graph_of_python_functions_moves_out_again():
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0].cos()

    x = leaf()
    with arena(limit=LIMIT, spill=True):
        loss = functools.reduce(lambda y, _: Sine.apply(y), range(DEPTH), x).sum()
        for _ in range(2):
            (found,) = keep(torch.autograd.grad(loss, x, retain_graph=True))
    plain = functools.reduce(lambda y, _: y.sin(), range(DEPTH), x).sum()
    assert same_bits([found], torch.autograd.grad(plain, x))
