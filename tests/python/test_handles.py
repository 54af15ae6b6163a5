"""`own`, `Resource`, and forced release."""

import copy
import ctypes
import gc
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import MIB, isolated, on_a_thread, place, program, resident, succeeds
from torcharena import (
    OwnershipError,
    ReleasedError,
    Resource,
    WrongThreadError,
    arena,
    is_released,
    keep,
    own,
    release,
    stats,
)


def trained(model):
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2, model[0].in_features)).sum().backward()
    optimizer.step()
    return optimizer


def state_of(optimizer):
    return [tensor for state in optimizer.state.values() for tensor in state.values()]


def test_closing_a_model_releases_all_that_it_has_whoever_refers_to_it():
    model, other = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), nn.Linear(1, 1)
    model.table, model.cache, model.refers_to = torch.ones(1), [torch.ones(1)], [other]
    optimizer, weights = trained(model), model.state_dict()
    everything = [*model.parameters(), *model.buffers(), model[0].weight.grad, *state_of(optimizer)]
    with own(model) as same:
        assert same is model
    assert all(map(is_released, [*everything, model.table, model.cache[0]]))
    assert weights["0.weight"].shape == (2, 2) and not is_released(other.weight)
    this = test_closing_a_model_releases_all_that_it_has_whoever_refers_to_it
    with pytest.raises(ReleasedError, match=f"closed .*{place(this, 'with own')}"):
        model(torch.ones(2, 2))


@isolated
def test_closing_gives_the_pages_back_round_after_round():
    class Hooked(nn.Sequential):
        def note(self, *arguments):
            pass

    gc.disable()
    torch.ones(4 * MIB)  # raises glibc's threshold, so that the weights come from its heap
    levels, survivors = [], []
    for _ in range(100):
        with torch.device("meta"):
            model = Hooked(*(nn.Linear(1024, 1024) for _ in range(50)))
        model.to_empty(device="cpu").register_forward_hook(model.note)
        for parameter in model.parameters():
            parameter.detach().zero_()
        survivors.append(torch.optim.SGD(model.parameters()))
        loaded = resident()
        own(model).close()
        levels.append(resident())
        assert loaded - levels[-1] > 0.9 * 200 * MIB
    assert levels[-1] - levels[0] < 32 * MIB, (levels[0], levels[-1])


def test_closing_an_optimizer_spares_its_parameters():
    model = nn.Sequential(nn.Linear(2, 2))
    with own(trained(model)) as optimizer:
        pass
    assert all(map(is_released, state_of(optimizer))) and model[0].weight.grad.shape == (2, 2)


def test_a_shared_layer_lives_until_the_second_handle_closes():
    shared = nn.Linear(2, 2)
    first, second = own(nn.Sequential(shared, nn.Linear(2, 2))), own(nn.Sequential(shared))
    unshared = first.value[1]
    first.close()
    assert is_released(unshared.weight) and second.value(torch.ones(2)).shape == (2,)
    second.close()
    assert is_released(shared.weight)


def test_there_is_one_owner():
    model, bystander = nn.Linear(1, 1), torch.ones(1)
    with own(model), arena() as block:
        for attempt in (own, release, block.adopt, lambda it: release([bystander, it.bias])):
            with pytest.raises(OwnershipError):
                attempt(model)
        assert bystander == 1
    with pytest.raises(ReleasedError):
        own(model.weight)
    with Resource(1, id) as resource, pytest.raises(TypeError, match="one owner"):
        copy.copy(resource)


def test_a_handle_has_one_thread_until_it_is_transferred():
    freed = []
    owned, resource = (
        own(torch.ones(1)),
        Resource(7, lambda it: freed.append(threading.get_ident())),
    )
    for use in (lambda: owned.value, lambda: resource.address, owned.close, resource.transfer):
        with pytest.raises(WrongThreadError, match="transfer"):
            on_a_thread(use)
    tickets = owned.transfer(), resource.transfer()
    assert is_released(owned) and is_released(resource)
    with pytest.raises(ReleasedError, match="transferred"):
        owned.value
    resource.close()

    def claim():
        with tickets[0].claim() as tensor, tickets[1].claim() as claimed:
            assert tensor == 1 and claimed.address == 7 and not freed
        return threading.get_ident()

    assert freed == [] and [on_a_thread(claim)] == freed
    with pytest.raises(OwnershipError, match="already used"):
        tickets[1].claim()


def test_a_resource_of_a_real_library_counts_and_is_freed_once():
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    before = stats().live_bytes
    with arena(limit=1500) as block:
        buffer = Resource(libc.malloc(1000), libc.free, nbytes=1000, name="buffer")
        ctypes.memset(buffer.address, 0, 1000)
        assert block.stats.live_bytes == stats().live_bytes - before == 1000
        with pytest.raises(torch.OutOfMemoryError):
            torch.ones(200)
    buffer.close(), release(buffer)
    assert block.stats.live_bytes == 0
    with pytest.raises(ReleasedError, match="Resource 'buffer' was closed"):
        buffer.address


def test_a_resource_that_would_pass_the_limit_is_freed():
    freed = []
    with arena(limit=10), pytest.raises(torch.OutOfMemoryError, match="was freed"):
        Resource(3, freed.append, nbytes=11)
    assert freed == [3]


@pytest.mark.parametrize(
    ("make", "error", "name"),
    [
        (lambda: Resource(None, id), ValueError, "address"),
        (lambda: Resource(ctypes.c_void_p(), id), ValueError, "address"),
        (lambda: Resource(-1, id), ValueError, "address"),
        (lambda: Resource("1", id), TypeError, "address"),
        (lambda: Resource(1, None), TypeError, "free"),
        (lambda: Resource(1, id, nbytes=-1), ValueError, "nbytes"),
        (lambda: Resource(1, id, name=1), TypeError, "name"),
        (lambda: own([]), TypeError, "obj"),
        (lambda: release(nn.Linear(1, 1).parameters()), TypeError, "iterator"),
    ],
)
def test_a_bad_argument_is_named(make, error, name):
    with pytest.raises(error, match=name):
        make()


def test_handles_close_with_their_arena_newest_first_unless_they_escape():
    freed, outer = [], []
    with arena():
        with arena():
            first, rest = Resource(1, freed.append), [Resource(2, freed.append)]
            kept, owned = keep(Resource(3, freed.append)), own(torch.ones(1))
            outer.append(Resource(4, freed.append))
        assert freed == [2, 1] and is_released(owned)
    with arena(release="all"):
        outer.append(Resource(5, freed.append))
    assert freed == [2, 1, 5]
    release([kept, outer])
    assert freed == [2, 1, 5, 4, 3]


def test_a_failing_free_stops_no_other():
    def fail(address):
        freed.append(address)
        raise OSError(address)

    freed = []
    with pytest.raises(ExceptionGroup) as caught, arena():
        resources = [Resource(1, fail), Resource(2, freed.append), Resource(3, fail)]
        x = torch.ones(1)
    assert [error.args for error in caught.value.exceptions] == [(3,), (1,)]
    assert freed == [3, 2, 1] and is_released(x)
    with pytest.raises(KeyError) as caught, arena(), Resource(4, fail):
        resource = Resource(5, fail)
        raise KeyError
    assert [note[-10:] for note in caught.value.__notes__] == ["OSError: 4", "OSError: 5"]


def test_dropping_an_unclosed_handle_warns_with_its_line():
    freed, tensor = [], torch.ones(1)
    this = test_dropping_an_unclosed_handle_warns_with_its_line
    with pytest.warns(ResourceWarning, match=place(this, "Resource" + "(1")):
        Resource(1, freed.append)
    with pytest.warns(ResourceWarning, match="gave up ownership"):
        own(tensor)
    assert freed == [1] and tensor == 1
    own(tensor).close()


def test_a_resource_in_a_cycle_with_its_own_free_is_collected():
    class Wrapper:
        def __init__(self):
            self.log, self.resource = freed, Resource(1, self.free)

        def free(self, address):
            self.log.append(address)

    freed = []
    with pytest.warns(ResourceWarning):
        Wrapper()
        gc.collect()
    assert freed == [1]


def test_a_resource_dropped_elsewhere_waits_for_its_threads_next_call():
    freed = []
    holder = [Resource(1, lambda it: freed.append(threading.get_ident()))]
    with pytest.warns(ResourceWarning, match="will be freed by its thread"):
        on_a_thread(holder.clear)
    assert freed == []
    stats()
    assert freed == [threading.get_ident()]


@pytest.mark.parametrize("end", ["close", "drop"])
def test_a_resource_whose_thread_has_ended_is_freed_where_it_is_closed_or_dropped(end):
    freed = []
    holder = [on_a_thread(lambda: Resource(1, freed.append))]
    assert holder[0].address == 1 and freed == []
    with warnings.catch_warnings(record=True, action="always") as said:
        if end == "close":
            holder[0].close()
        holder.clear()
    assert freed == [1] and len(said) == (end == "drop")


@pytest.mark.parametrize("maker_has_ended", [False, True])
def test_a_ticket_that_is_dropped_frees_its_resource_at_once(maker_has_ended):
    freed, pool = [], ThreadPoolExecutor(1)
    holder = []
    pool.submit(lambda: holder.append(Resource(1, freed.append).transfer())).result()
    if maker_has_ended:
        pool.shutdown()
    with pytest.warns(ResourceWarning, match="It was freed"):
        holder.clear()
    assert freed == [1]
    pool.shutdown()
    assert freed == [1]


def test_orphans_and_tickets_are_freed_at_exit():
    source = """
        import threading
        from torcharena import Resource
        held = []
        make = lambda: held.extend([Resource(1, print), Resource(2, print).transfer()])
        threading.Thread(target=make).start()
    """
    assert succeeds(program(source)).split() == ["2", "1"]


def test_a_generator_closed_elsewhere_sends_its_resource_home():
    def generate():
        with arena():
            resource = Resource(1, lambda it: freed.append(threading.get_ident()))
            yield

    freed, generator = [], generate()
    next(generator)
    on_a_thread(generator.close)
    assert freed == []
    stats()
    assert freed == [threading.get_ident()]


def test_release_drops_a_handle_and_never_a_storage():
    weight = torch.ones(3, requires_grad=True)
    x = torch.arange(3.0)
    view, loss = x[1:], (x * weight).sum()
    release({"x": x}), release(x)
    loss.backward()
    assert is_released(x) and weight.grad.tolist() == view._base.tolist() == [0, 1, 2]


def test_a_released_gradient_or_subclass_is_still_whole_for_its_native_users():
    from torch.testing._internal.two_tensor import TwoTensor

    weight = TwoTensor(torch.ones(2), torch.ones(2)).requires_grad_()
    saved = weight * 3
    loss = saved.square().sum()
    release(saved)
    loss.backward()
    release(weight.grad)
    assert weight.grad.a.tolist() == [18, 18]


@isolated
def test_forcing_never_takes_a_storage_from_under_a_numpy_array():
    arrays = []
    with arena(release="all"):
        arrays += [torch.full((MIB,), 3.0).numpy(), torch.full((MIB,), 3.0).numpy()]
    release(arrays[1].base)
    with arena():
        scribbles = [torch.zeros(MIB) for _ in range(3)]
    assert all((array == 3).all() for array in arrays)
    arrays.clear()
    assert stats().live_bytes == 0


def test_adopt_releases_whoever_refers_to_it():
    freed = []
    model, resource, spared = nn.Linear(1, 1), Resource(1, freed.append), torch.ones(1)
    with arena(release="none") as block:
        assert block.adopt(model) is model
        keep(block.adopt([resource, spared])[1])
        assert model(torch.ones(1)).shape == (1,)
    assert is_released(model.weight) and freed == [1] and spared == 1


def test_release_all_takes_stored_tensors_and_spares_training_state():
    outer, table, holder = [], {}, types.SimpleNamespace()
    weight = torch.ones(1, requires_grad=True)
    with arena(release="all"):
        base = torch.ones(2)
        outer += [base, base[:1]]
        table["k"], holder.attribute = torch.ones(1), torch.ones(1)
        holder.module = nn.Sequential(nn.Linear(1, 1))
        holder.module.attribute = torch.ones(1)
        holder.optimizer = trained(holder.module)
        holder.shared = torch.ones(1)
        loss = keep(holder.shared * weight)
        handle = keep(own(owned := torch.ones(1)))
    assert all(map(is_released, [*outer, table["k"], holder.attribute]))
    spared = [holder.module.attribute, *holder.module.parameters(), *state_of(holder.optimizer)]
    assert not any(map(is_released, [*spared, holder.shared, loss, owned]))
    handle.close()


@isolated
def test_release_all_finds_modules_that_the_collector_has_frozen():
    module = nn.Identity()
    gc.freeze()
    with arena(release="all"):
        module.lazy = torch.ones(1)
    assert module.lazy == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_release_all_spares_what_a_checkpoints_backward_needs(reentrant):
    def gradient(block):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1))
        with block:
            x = torch.ones(3, 4, requires_grad=True)
            loss = block.escape(checkpoint(model, x, use_reentrant=reentrant).sum())
        loss.backward()
        return model[0].weight.grad

    with warnings.catch_warnings(action="error"):
        assert torch.equal(gradient(arena(release="all")), gradient(arena(release="none")))
