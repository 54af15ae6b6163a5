"""The hooks that autograd runs on its own threads may use the handles of backward's caller."""

import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support import isolated, on_a_thread
from torcharena import ReleasedError, Resource, WrongThreadError, arena, is_released, own, release


def backward_with(hook, is_nested=False):
    def run(gradient):
        threads.append(threading.get_ident())
        hook()

    def double(tensor):
        doubled = tensor * 2
        if doubled.requires_grad:
            doubled.register_hook(run)
        return doubled * 2

    threads, weight = [], torch.ones(4, device="cuda:0", requires_grad=True)
    result = checkpoint(double, weight, use_reentrant=True) if is_nested else double(weight)
    result.sum().backward()
    assert len(threads) == 1 and threads != [threading.get_ident()]


@isolated
def test_it_needs_no_arena():
    with Resource(7, id) as resource:
        backward_with(lambda: resource.address)
    handle = own(torch.ones(1))
    backward_with(handle.close)
    assert is_released(handle)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("close", [lambda it: it.close(), release])
def test_a_value_closes_at_once_and_a_resource_on_its_own_thread(close, is_nested):
    def hook():
        assert handle.value is tensor and resource.address == 7
        close(handle), close(resource)
        assert is_released(tensor) and not freed
        with pytest.raises(ReleasedError):
            resource.address

    freed, tensor = [], torch.ones(1)
    with arena():
        handle = own(tensor)
        resource = Resource(7, lambda _: freed.append(threading.get_ident()))
        backward_with(hook, is_nested)
        assert freed == [threading.get_ident()]


def test_a_resource_is_freed_even_if_the_pass_fails():
    def hook():
        with resource:
            raise KeyError

    freed = []
    resource = Resource(7, freed.append)
    with pytest.raises(KeyError):
        backward_with(hook)
    assert freed == [7]


def test_a_hook_may_transfer_and_make_handles():
    def hook():
        made.extend([old.transfer().claim(), own(torch.ones(1))])
        with Resource(7, lambda _: freed.append(threading.get_ident())):
            pass
        assert freed == [threading.get_ident()]

    made, freed, old = [], [], own(torch.ones(1))
    backward_with(hook)
    assert is_released(old) and [it.value.item() for it in made] == [1, 1]
    release(made)


def test_another_threads_pass_gets_no_such_right():
    handle = own(torch.ones(1))
    for use in (lambda: handle.value, handle.close, handle.transfer):
        with pytest.raises(WrongThreadError):
            on_a_thread(lambda: backward_with(use))
    handle.close()
