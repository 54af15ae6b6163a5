"""`share`: one owner, any number of borrowers on any thread."""

import asyncio
import copy
import functools
import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from support import isolated, on_a_thread, place, program
from torcharena import (
    ArenaError,
    ArenaWarning,
    OwnershipError,
    ReleasedError,
    Shared,
    Ticket,
    arena,
    is_released,
    keep,
    own,
    release,
    share,
)


def scaling_by(factor):
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, factor)
    return model


def test_the_classes_of_handles_can_be_imported():
    with share(torch.ones(1)) as shared:
        assert type(shared) is Shared and not hasattr(shared, "transfer")
    ticket = own(torch.ones(1)).transfer()
    assert type(ticket) is Ticket
    ticket.close()


@pytest.mark.parametrize("end", [Shared.close, release, lambda it: it.replace(scaling_by(3))])
def test_a_value_that_was_given_up_closes_with_its_last_borrow(end):
    shared = share(scaling_by(2))
    with shared.borrow() as model:
        with shared.borrow() as same:
            on_a_thread(lambda: end(shared))
        assert same is model and model(torch.ones(1)) == 2
    assert is_released(model.weight)
    shared.close()


def test_with_no_borrower_it_closes_at_once_as_an_owned_model_does():
    first, second = scaling_by(1), scaling_by(2)
    optimizer = torch.optim.Adam(first.parameters())
    first(torch.ones(1)).backward()
    optimizer.step()
    with share(first) as shared:
        never_entered = shared.borrow()
        shared.replace(second)
        assert is_released(optimizer.state[first.weight]["exp_avg"]) and is_released(first.weight)
        with never_entered as model:
            assert model is second
    assert is_released(second.weight) and is_released(shared)


def test_a_closed_handle_lends_nothing_and_takes_nothing():
    shared, new = share(torch.ones(1)), torch.ones(1)
    early = shared.borrow()
    shared.close()
    line = place(test_a_closed_handle_lends_nothing_and_takes_nothing, "shared.close")
    for use in (shared.borrow, early.__enter__, shared.__enter__, lambda: shared.replace(new)):
        with pytest.raises(ReleasedError, match=f"closed .*{line}"):
            use()
    own(new).close()


def test_there_is_one_owner_until_the_last_borrow_ends():
    model, other = scaling_by(1), scaling_by(2)
    with own(other), share(model) as shared:
        with pytest.raises(OwnershipError, match="transfer"):
            shared.replace(other)
        with pytest.raises(OwnershipError):
            share(other)
        with pytest.raises(TypeError, match="obj must be"):
            shared.replace([])
        with pytest.raises(TypeError, match="one owner"):
            copy.copy(shared)
        with shared.borrow() as borrowed:
            for _ in ("current", "replaced"):
                for attempt in (own, share, shared.replace, release):
                    with pytest.raises(OwnershipError):
                        attempt(model)
                shared.replace(scaling_by(3))
            assert borrowed is model and model(torch.ones(1)) == 1


def test_a_layer_lives_while_any_version_that_has_it_does():
    base = scaling_by(2)
    with share(nn.Sequential(base, scaling_by(3))) as shared:
        with shared.borrow() as first:
            shared.replace(nn.Sequential(base, scaling_by(5)))
            shared.replace(nn.Sequential(base, scaling_by(7)))
            shared.replace(scaling_by(11))
            assert first(torch.ones(1)) == 6
        assert is_released(base.weight)


def test_one_borrow_cannot_serve_two_blocks_at_once():
    with share(torch.ones(1)) as shared:
        borrow = shared.borrow()
        with borrow as tensor:
            shared.replace(torch.ones(1))
            with pytest.raises(ArenaError, match="once for each block"), borrow:
                pass
            assert tensor == 1
        assert is_released(tensor)


def test_an_error_or_a_cancellation_ends_a_borrow():
    async def serve():
        with shared.borrow():
            shared.close()
            await asyncio.Event().wait()

    model = scaling_by(1)
    shared = share(model)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(serve(), 0.01))
    assert is_released(model.weight)


def test_it_closes_with_its_arena_unless_it_is_kept():
    first, second = scaling_by(1), scaling_by(2)
    with arena():
        local, kept = share(first), keep(share(second))
    assert is_released(first.weight) and not is_released(second.weight)
    with arena(release="all"):
        kept.replace(torch.ones(1))
    with kept, kept.borrow() as tensor:
        assert tensor == 1
    with arena(dry_run=True):
        pretended = share(torch.ones(1))
    with pytest.warns(ArenaWarning, match="Shared handle"):
        pretended.borrow()


def test_dropping_it_unclosed_warns_and_releases_nothing():
    model = scaling_by(1)
    model.handle, weight, alive = share(model), model.weight, weakref.ref(model)
    with model.handle.borrow():
        del model
        gc.collect()
        assert not is_released(alive().handle)
    with pytest.warns(ResourceWarning, match="gave up ownership"):
        gc.collect()
    assert alive() is None and weight == 1


@isolated
def test_a_forked_child_borrows_and_replaces_its_own_copy():
    model = scaling_by(2)
    with share(model) as shared:
        if not (child := os.fork()):
            with shared.borrow() as inherited:
                shared.replace(scaling_by(3))
                works = inherited is model and not is_released(model.weight)
            os._exit(not (works and is_released(model.weight)))
        assert os.waitpid(child, 0)[1] == 0 and model.weight == 2


@isolated
def test_no_request_fails_while_the_model_is_swapped():
    def serve():
        seen = set()
        while not done.is_set():
            with shared.borrow() as model:
                assert model(torch.ones(64, 1)).eq(model.factor).all()
                seen.add(model.factor)
                served.set()
        return seen

    models, done, served = [scaling_by(n) for n in range(50)], threading.Event(), threading.Event()
    for factor, model in enumerate(models):
        model.factor = factor
    with share(models[0]) as shared, ThreadPoolExecutor(4) as pool:
        results = [pool.submit(serve) for _ in range(4)]
        for model in models[1:]:
            served.clear()
            served.wait(10)
            shared.replace(model)
        done.set()
        assert len(set().union(*(it.result() for it in results))) > 1
    assert all(is_released(model.weight) for model in models)


def test_a_handle_that_lasts_until_exit_goes_quietly():
    result = program("""
        import sys, torch, torcharena
        served = torcharena.share(torch.nn.Linear(1, 1))
        sys.modules.pop("warnings")  # so that warning of it needs an import
    """)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    "link",
    [lambda old: old.forward, functools.partial, lambda old: lambda x: old(x)],
    ids=["method", "partial", "closure"],
)
def test_what_the_new_value_calls_of_the_old_one_stays_open(link):
    old, new, x = nn.Linear(2, 2), nn.Module(), torch.ones(2)
    expected, new.forward = old(x).detach(), link(old)
    with share(old) as served:
        served.replace(new)
        with served.borrow() as model:
            assert torch.equal(model(x), expected)
