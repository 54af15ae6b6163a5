"""Nothing reads or changes a graph that a backward pass is using, on any thread."""

import contextlib
import gc
import queue
import sys
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import isolated, rounds
from torcharena import ArenaError, LeakError, ReleasedError, arena, is_released, keep, leak_check
from torcharena._loader.extension import native


@contextlib.contextmanager
def paused_in_backward(loss, at, start=torch.Tensor.backward):
    """Another thread's pass stops where the gradient of `at` is known, until the block ends."""
    inside, go = threading.Event(), threading.Event()
    at.register_hook(lambda gradient: (inside.set(), go.wait(), None)[2])
    thread = threading.Thread(target=start, args=[loss])
    thread.start(), inside.wait()
    try:
        yield
    finally:
        go.set(), thread.join()


def test_a_report_leaves_out_what_a_running_pass_saved_and_nothing_else():
    weight, stored = torch.ones(1000, requires_grad=True), {}
    with pytest.raises(LeakError) as caught, contextlib.ExitStack() as stack:
        with leak_check():
            stored["running"] = weight.exp().sum()
            stored["idle"] = weight.exp().sum()
            stack.enter_context(paused_in_backward(stored["running"], stored["running"]))
    pinned = {group.holder[-10:]: group.pinned_bytes for group in caught.value.report.leaks}
    assert sorted(pinned.values()) == [0, 4000] and pinned["ed['idle']"] == 4000


def test_free_graphs_leaves_a_running_pass_its_graph_and_frees_the_others():
    weight, stored = torch.ones(2, requires_grad=True), []
    with contextlib.ExitStack() as stack, arena(free_graphs=True):
        stored += [(weight * 3).sum(), (weight * 5).sum()]
        stack.enter_context(paused_in_backward(stored[0], stored[0]))
    assert weight.grad.tolist() == [3, 3]
    with pytest.raises(ReleasedError):
        stored[1].backward()


def test_release_all_spares_what_a_running_pass_may_need():
    def gradient(policy):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1))
        with contextlib.ExitStack() as stack, arena(release=policy):
            loss = keep(checkpoint(model, torch.ones(3, 4), use_reentrant=False).sum())
            stack.enter_context(paused_in_backward(loss, loss))
        return model[0].weight.grad

    assert torch.equal(gradient("all"), gradient("none"))


def test_release_all_is_not_held_up_by_an_unrelated_pass():
    model, stored = nn.Linear(2, 2), []
    model.last = model(torch.ones(2)).sum()
    with paused_in_backward(model.last, model.last), arena(release="all"):
        stored.append(torch.ones(1))
    assert is_released(stored[0])


def test_keep_in_a_hook_takes_the_gradient_too():
    weight = torch.ones(1000, requires_grad=True)
    weight.register_post_accumulate_grad_hook(lambda it: keep(it) is None or None)
    before = native.kept_bytes("cpu")
    with arena():
        (weight * 2).sum().backward()
    assert weight.grad.sum() == 2000 and native.kept_bytes("cpu") - before == 4000


class WhenFreed(torch.autograd.Function):
    """Calls `callback` as its node is freed."""

    @staticmethod
    def forward(context, x, callback):
        context.note = type("Note", (), {"__del__": lambda self: callback()})()
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return gradient, None


@isolated
def test_a_pass_waits_while_its_graph_is_being_freed():
    def attempt():
        try:
            outcomes.append(torch.autograd.grad(stored[0], weight, allow_unused=True))
        except ArenaError as error:
            outcomes.append(type(error))

    def in_the_middle():
        attempt()
        thread.start(), thread.join(0.2)

    weight, stored, outcomes = torch.ones(1, requires_grad=True), [], []
    thread = threading.Thread(target=attempt)
    with arena(free_graphs=True):
        stored.append(WhenFreed.apply(weight, in_the_middle).exp())
    thread.join()
    assert outcomes == [ArenaError, ReleasedError]


def by_report(stored):
    with contextlib.suppress(LeakError), leak_check():
        stored.append(torch.ones(1))


def by_release_all(stored):
    for _ in range(30):
        with arena(release="all"):
            stored.append(torch.ones(1))


@pytest.mark.parametrize("look", [by_report, by_release_all])
@isolated
def test_looking_at_all_graphs_is_safe_while_another_thread_trains(look):
    def train():
        while not done:
            model.zero_grad()
            model.last = model(torch.ones(64, 32))
            model.last.sum().backward()
            seen.add(model[0].weight.grad.sum().item())

    torch.set_num_threads(1), sys.setswitchinterval(1e-4), gc.freeze()
    model = nn.Sequential(*(it for _ in range(60) for it in (nn.Linear(32, 32), nn.Tanh())))
    done, seen, thread = [], set(), threading.Thread(target=train)
    thread.start()
    try:
        for _ in range(6):
            look([])
    finally:
        done.append(True), thread.join()
    assert len(seen) == 1


@isolated
def test_a_loss_that_is_handed_to_another_thread_gives_a_whole_gradient_or_raises():
    def work():
        while (loss := losses.get()) is not None:
            with contextlib.suppress(ReleasedError):
                seen.add(torch.autograd.grad(loss, model[0].bias)[0].sum().item())

    def forward():
        return model(torch.ones(64, 16)).sum()

    torch.set_num_threads(1), sys.setswitchinterval(1e-5)
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(20)))
    losses, seen, thread = queue.Queue(2), set(), threading.Thread(target=work)
    thread.start()
    losses.put(forward())
    for _ in range(rounds(1000)):
        with arena(free_graphs=True):
            losses.put(forward(), timeout=30)
    losses.put(None), thread.join()
    assert len(seen) == 1


@isolated
def test_a_graph_that_another_thread_is_detaching_is_not_read():
    def while_it_dies():
        inside.set(), go.wait()

    inside, go, model, stored = threading.Event(), threading.Event(), nn.Module(), []
    model.last = WhenFreed.apply(torch.ones(1, requires_grad=True), while_it_dies).sin().cos()
    thread = threading.Thread(target=torch.detach_, args=(model.last,))
    thread.start(), inside.wait()
    with arena(release="all"):
        stored.append(torch.ones(1))
    go.set(), thread.join()
    assert is_released(stored[0]) and model.last.grad_fn is None


def test_a_pass_that_torchscript_starts_is_known():
    if not hasattr(torch.jit, "CompilationUnit"):
        pytest.skip("this torch has no TorchScript")
    scripted = torch.jit.CompilationUnit("def start(loss):\n    loss.backward()\n").start
    weight, stored = torch.ones(1000, requires_grad=True), {}
    with pytest.raises(LeakError) as caught, contextlib.ExitStack() as stack:
        with leak_check():
            stored["loss"] = weight.exp().sum()
            stack.enter_context(paused_in_backward(stored["loss"], stored["loss"], scripted))
    assert [group.pinned_bytes for group in caught.value.report.leaks] == [0]


def test_a_pass_from_a_gradient_edge_reaches_only_its_own_graph():
    weight, stored = torch.ones(2, requires_grad=True), []
    running = (weight * 3).sum()
    edge = torch.autograd.graph.get_gradient_edge(running)
    start = lambda _: torch.autograd.backward([edge], [torch.ones(())])  # noqa: E731
    with paused_in_backward(running, running, start), arena(free_graphs=True):
        stored.append((weight * 5).sum())
    with pytest.raises(ReleasedError):
        stored[0].backward()


@pytest.mark.parametrize("detach", [torch.Tensor.detach_, torch.detach_, torch.ops.aten.detach_])
def test_detaching_takes_the_node_off_before_it_is_freed(detach):
    seen, weight = [], torch.ones(2, requires_grad=True)
    x = WhenFreed.apply(weight, lambda: seen.append((x.grad_fn, x.requires_grad))).sin()
    with pytest.raises(RuntimeError, match="detach views"):
        detach(x[0])
    detach(x)
    assert seen == [(None, False)]
