"""What the end of a block releases, and what escapes."""

import asyncio
import collections
import ctypes
import gc
import textwrap
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from support import mebibytes, on_a_thread
from torcharena import ReleasedError, Resource, arena, is_released, keep, release, unscoped

Pair = collections.namedtuple("Pair", "first second")


class Output(collections.OrderedDict):
    """Holds each value twice, as the outputs of transformers do."""

    def __init__(self, value):
        super().__init__(value=value)
        self.value = value


class Subclass(torch.Tensor):
    pass


def test_a_local_is_released():
    with arena() as block:
        x = torch.ones(3)
        alias = x
    assert is_released(x) and is_released(alias)
    assert block.stats == (1, 1, 0, 0, 0, 12)


def test_a_temporary_dies_as_early_as_without_an_arena():
    with arena() as block:
        for _ in range(20):
            mebibytes(1).sum()
    assert block.stats.peak_bytes < 1.1 * 2**20
    assert (block.stats.born, block.stats.released) == (40, 0)


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda t: [t, t], lambda c: c[0]),
        (lambda t: (1, [{"k": t}]), lambda c: c[1][0]["k"]),
        (lambda t: {t: 1}, lambda c: next(iter(c))),
        (lambda t: {t}, lambda c: next(iter(c))),
        (lambda t: frozenset([t]), lambda c: next(iter(c))),
        (lambda t: collections.deque([t]), lambda c: c[0]),
        (lambda t: collections.defaultdict(list, k=[t]), lambda c: c["k"][0]),
        (lambda t: Pair(t, None), lambda c: c.first),
        (lambda t: [[t]] * 2, lambda c: c[1][0]),
        (lambda t: t.max(0), lambda c: c.values),
        (Output, lambda c: c.value),
    ],
)
def test_a_container_that_only_locals_hold_is_local(wrap, unwrap):
    with arena():
        container = wrap(torch.ones(3))
        also = container
    assert is_released(unwrap(container))


@pytest.mark.parametrize(
    "hold",
    [
        lambda t: [t],
        lambda t: types.SimpleNamespace(t=t),
        lambda t: lambda: t,
        lambda t: t[1:],
        lambda t: t * torch.ones(3, requires_grad=True),
        lambda t: (x for x in [t]),
    ],
)
def test_any_other_holder_makes_it_escape(hold):
    outer = []
    with arena() as block:
        x = torch.ones(3)
        outer.append(hold(x))
    assert x.sum() == 3
    assert block.stats.released == 0 and block.stats.escaped >= 1


def test_a_local_container_that_is_also_stored_outside_escapes_whole():
    outer = {}
    with arena():
        x = torch.ones(3)
        both = outer["k"] = [[x]]
    assert not is_released(x)


@pytest.mark.parametrize("base", [list, tuple, set, collections.deque])
def test_a_container_with_a_finalizer_finds_its_items_whole(base):
    class Buffer(base):
        def __del__(self):
            written.extend(item.item() for item in self)

    written = []
    with arena():
        nested, plain = [Buffer([torch.ones(1)])], torch.ones(1)
    del nested
    assert written == [1] and is_released(plain)


@pytest.mark.parametrize("wrap", [lambda t: {t}, lambda t: collections.deque([[t]]), Output])
def test_a_weak_reference_to_a_container_lets_its_items_escape(wrap):
    with arena():
        x = torch.ones(1)
        container = wrap(x)
        weak = weakref.ref(container)
    assert weak() is container and x == 1


def test_a_numpy_array_and_a_detached_alias_keep_their_bytes():
    outer = []
    with arena():
        x = torch.arange(4.0)
        outer += [x.numpy(), x.detach()]
    with arena():
        torch.zeros(4)
    assert is_released(x)
    assert outer[0].tolist() == outer[1].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("take", [lambda x: x, lambda x: x[1:], lambda x: x.requires_grad_()])
def test_a_weak_cache_keeps_its_entry_while_a_local_holds_the_tensor(take):
    cache = weakref.WeakValueDictionary()
    with arena():
        x = take(cache.setdefault("x", torch.ones(3)))
    assert not is_released(x) and cache["x"].sum() == 3
    del x
    assert not cache


ADDRESSES = {
    "data_ptr": lambda x: x.data_ptr(),
    "of a view that is gone": lambda x: x[:5].data_ptr(),
    "of an alias that is gone": lambda x: x.detach().data_ptr(),
    "of the storage": lambda x: x.untyped_storage().data_ptr(),
    "of an array that is gone": lambda x: x.numpy().ctypes.data,
    "through DLPack": lambda x: np.from_dlpack(x).ctypes.data,
    "of an attribute": lambda x: vars(x).setdefault("scales", [x.clone()])[0].data_ptr(),
    "on another thread": lambda x: on_a_thread(x.detach().data_ptr),
}


@pytest.mark.parametrize("address_of", ADDRESSES.values(), ids=ADDRESSES)
def test_an_address_is_good_while_a_local_holds_the_tensor(address_of):
    with arena() as block:
        x, other = torch.arange(1000.0), torch.ones(1000)
        values = (ctypes.c_float * 1000).from_address(address_of(x))
    with arena():
        reused = [torch.full((1000,), -1.0) for _ in range(4)]
    assert is_released(other) and not is_released(x) and values[:] == list(range(1000))
    del x
    assert block.stats.live_bytes == 0


def test_a_weak_reference_to_the_storage_lets_a_local_escape():
    with arena():
        x, y, looked_at = torch.ones(3), torch.ones(3), torch.ones(3)
        native, weak = StorageWeakRef(x.untyped_storage()), weakref.ref(y.untyped_storage())
        looked_at.untyped_storage().nbytes()
    assert not native.expired() and weak() is not None and is_released(looked_at)


def test_a_search_of_the_heap_meets_no_released_tensor():
    with arena():
        x = torch.ones(3)
    release(y := torch.ones(3))
    found = {id(it) for it in gc.get_objects()}
    assert is_released(x) and not found & {id(x), id(y)}


def test_attributes_and_hooks_of_a_released_tensor_go():
    class Hook:
        def __call__(self, grad):
            return grad

    with arena():
        x = torch.ones(3, requires_grad=True)
        x.extra, hook = torch.ones(3), Hook()
        x.register_hook(hook)
        weak = [weakref.ref(x.extra), weakref.ref(hook)]
        del hook
    assert [reference() for reference in weak] == [None, None]
    assert vars(x) == {}


def test_views_and_chains_of_results_all_go():
    weight = torch.ones(4, requires_grad=True)
    with arena() as block:
        base = torch.ones(4)
        view = base[:2]
        chain = [base * weight]
        for _ in range(50):
            chain.append(chain[-1].sin())
        older = torch.ones(1)
        older.holds = newer = torch.ones(1)
    assert all(map(is_released, [base, view, older, newer, *chain]))
    assert block.stats.live_bytes == 0


def test_a_name_that_is_read_first_carries_its_value_to_the_next_pass():
    total, h = 0, torch.zeros(2)
    for _ in range(3):
        with arena():
            total += torch.ones(2)
            h = h + 1
    assert total.tolist() == h.tolist() == [3, 3]


def test_a_name_whose_assignment_a_branch_can_skip_carries_too():
    for step in range(3):
        with arena():
            if step == 0:
                h = torch.zeros(2)
            h = h + 1
    assert h.tolist() == [3, 3]


def test_names_assigned_in_loops_branches_and_inner_statements_are_local():
    with arena():
        for _ in range(2):
            looped = torch.ones(1)
        with torch.no_grad():
            inner = looped + 1
        if inner.item() > 0:
            branched = inner + 1
        else:
            branched = inner - 1
        try:
            raise KeyError
        except KeyError:
            handled = branched + 1
        first, *rest = torch.ones(1), torch.ones(1)
    assert all(map(is_released, [looped, inner, branched, handled, first, *rest]))


def test_a_name_outside_the_body_is_a_holder():
    outer = []
    with arena():
        outer.append(torch.ones(1))
    assert not is_released(outer[0])


def test_global_and_nonlocal_names_are_no_locals():
    cell = None

    def run():
        global _global
        nonlocal cell
        with arena():
            _global, cell = torch.ones(1), torch.ones(1)

    run()
    assert not is_released(globals().pop("_global")) and not is_released(cell)


def test_a_cell_is_local_until_a_closure_outlives_the_block():
    closures = []
    with arena():
        alone, shared = torch.ones(2), torch.ones(2)
        sum(alone[i].item() for i in range(2))
        closures.append(lambda: shared)
    assert is_released(alone) and not is_released(closures[0]())


def test_a_comprehensions_variable_is_not_the_outer_name():
    def fill():
        nonlocal item
        item = torch.ones(1)

    item = None
    with arena():
        doubled = [item * 2 for item in [torch.ones(1)]]
        fill()
    assert is_released(doubled[0]) and not is_released(item)


def test_a_returned_or_yielded_tensor_escapes():
    def returns(wrap):
        with arena():
            x = torch.ones(2)
            y = wrap(x)
            return y

    def yields():
        with arena():
            x = torch.ones(2)
            yield x

    assert returns(lambda t: t).sum() == returns(lambda t: [t])[0].sum() == 2
    assert [x.sum() for x in list(yields())] == [2]


def test_leaving_by_break_or_continue_releases():
    for leave in ("continue", "break"):
        with arena():
            x = torch.ones(1)
            if leave == "continue":
                continue
            break
    assert is_released(x)


def test_a_locals_snapshot_does_not_stop_release():
    with arena():
        x = torch.ones(1)
        assert "x" in locals()
    assert is_released(x)


def test_a_locals_snapshot_that_is_stored_holds():
    outer = []
    with arena():
        x = torch.ones(1)
        outer.append(locals())
    assert not is_released(x)


def test_module_and_class_bodies_have_locals():
    source = """
        states = [torch.zeros(1)]
        for _ in range(2):
            with arena():
                x = torch.ones(1)
                states = [states[i] + 1 for i in range(1)]
        class Holder:
            with arena():
                y = torch.ones(1)
    """
    names = {"torch": torch, "arena": arena}
    exec(textwrap.dedent(source), names)
    assert is_released(names["x"]) and is_released(names["Holder"].y)
    assert names["states"][0] == 2


def test_a_function_with_hundreds_of_variables():
    body = "".join(f"\n        v{n} = torch.ones(1)" for n in range(300))
    names = {"torch": torch, "arena": arena}
    exec(f"def run():\n    with arena():{body}\n    return v0, v17, v299", names)
    assert all(map(is_released, names["run"]()))


@pytest.mark.parametrize("error", [KeyError("mine"), SystemExit(1), asyncio.CancelledError()])
def test_an_exception_leaves_the_locals_to_its_handler_and_closes_handles(error):
    freed = []
    with pytest.raises(type(error)) as caught, arena():
        x, parts, resource = torch.ones(1), [torch.ones(1)], Resource(1, freed.append)
        raise error
    assert caught.value is error and not hasattr(error, "__notes__")
    assert x == parts[0] == 1 and freed == [1]


@pytest.mark.parametrize(("policy", "error"), [("all", KeyError), ("locals", MemoryError)])
def test_release_all_and_running_out_of_memory_release_in_spite_of_an_exception(policy, error):
    with pytest.raises(error), arena(release=policy):
        x = torch.ones(1)
        raise error
    assert is_released(x)


def test_errors_name_the_right_lines_however_far_apart_they_are():
    block, made = "with arena():\n x = [\n  torch.ones(1)]\nmade += x\n", []
    source = "".join("\n" * gap + block for gap in (0, 1, 2, 40, 5000))
    exec(compile(source, "far.py", "exec"), {"arena": arena, "torch": torch, "made": made})
    starts = [n for n, line in enumerate(source.splitlines(), 1) if line.startswith("with")]
    for tensor, start in zip(made, starts, strict=True):
        with pytest.raises(
            ReleasedError, match=rf"far.py:{start + 2}\s+released +far.py:{start}\n"
        ):
            tensor + 1


def test_keyboard_interrupt_releases_nothing():
    with pytest.raises(KeyboardInterrupt), arena(release="all") as block:
        x = block.adopt(torch.ones(1))
        raise KeyboardInterrupt
    assert x == 1


def test_release_none_lets_locals_escape():
    with arena(release="none") as block:
        x = torch.ones(1)
    assert x == 1 and block.stats.escaped == 1


def test_what_escapes_belongs_to_the_enclosing_arena():
    with arena() as outer:
        results = []
        with arena() as inner:
            results.append(torch.ones(2))
            handed = inner.escape(torch.ones(2))
            kept = keep(torch.ones(2))
        assert results[0].sum() == handed.sum() == 2
    assert is_released(results[0]) and is_released(handed) and kept.sum() == 2
    assert inner.stats[:4] == (3, 0, 1, 2)
    assert outer.stats.live_bytes == kept.nbytes and outer.stats.peak_bytes >= 24


def test_escape_at_top_level_hands_to_no_arena():
    with arena() as block:
        x = block.escape(torch.ones(1))
    with arena():
        y = x
    assert y == 1


def test_the_outer_arenas_escape_passes_both_and_ignores_strangers():
    with arena() as top:
        stranger = torch.ones(1)
        with arena() as middle, arena() as inner:
            x = middle.escape(torch.ones(1))
            inner.escape(stranger)
        assert x == 1
    assert is_released(x) and is_released(stranger)
    assert top.stats.released == 2


def test_unscoped_tensors_belong_to_no_arena():
    with arena(limit=100, release="all") as block, unscoped():
        x = mebibytes(1)
        with arena():
            y = torch.ones(1000)
    assert not is_released(x) and is_released(y)
    assert block.stats == (0, 0, 0, 0, 0, 0)


def test_subclasses_are_released_even_those_defined_later():
    with arena():
        pass

    class Later(nn.Parameter):
        __slots__ = ("payload",)

        def __del__(self):
            seen.append(self.payload.item())

    seen = []
    with arena():
        early, late = torch.ones(1).as_subclass(Subclass), Later(torch.ones(1))
        late.payload = torch.full((1,), 7.0)
        weak = weakref.ref(late.payload)
    assert is_released(early) and is_released(late)
    assert weak() is None and seen == [7]


def test_a_finalizer_may_use_arenas_during_the_exit():
    def finalise():
        with arena():
            inner = torch.ones(1)
            gc.collect()
        seen.append(is_released(inner))

    seen = []
    with arena():
        tensors = [torch.ones(1) for _ in range(3)]
        for tensor in tensors:
            tensor.attribute = set()
            weakref.finalize(tensor.attribute, finalise)
    assert seen == [True] * 3 and all(map(is_released, tensors))


def test_arenas_may_close_out_of_order():
    first, second = arena(limit=100), arena()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    x = mebibytes(1)
    second.__exit__(None, None, None)
    torch.ones(1)
    assert (first.stats.born, second.stats.born) == (0, 1)
    assert not is_released(x)


def test_an_arena_that_is_dropped_while_open_ends():
    arena(limit=1).__enter__()
    assert mebibytes(1).numel()


def test_inference_mode_tensors_are_released():
    with torch.inference_mode(), arena():
        x = torch.ones(1)
    with pytest.raises(ReleasedError):
        x + 1


@pytest.mark.parametrize("counts", [(1, 5, 2), (5, 1, 7), (3, 3, 0)])
def test_what_escapes_many_arenas_belongs_to_each_in_turn(counts):
    stored = []
    with arena(release="all") as outer:
        with arena() as middle:
            for count in counts:
                with arena(), arena():
                    stored.extend(torch.ones(1) for _ in range(count))
            del stored[1]
            kept = keep(stored.pop(0))
        assert middle.stats.escaped == len(stored) == sum(counts) - 2
        assert middle.stats.kept == 1
        assert not any(map(is_released, stored))
    assert all(map(is_released, stored))
    assert outer.stats.released == len(stored)
    assert not is_released(kept)
