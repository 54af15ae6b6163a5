"""`spill=True` makes a step fit, and each way to a tensor finds its bytes."""

import ctypes
import functools
import gc
import os
import resource
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from spilling import (
    DEPTH,
    LIMIT,
    chain,
    gradients,
    has_no_file,
    leaf,
    moved,
    open_files,
    push_everything_out,
    train,
)
from torch.multiprocessing.reductions import StorageWeakRef

from support import MIB, isolated, mebibytes, program, python, rounds, same_bits, succeeds
from torcharena import ArenaWarning, ReleasedError, arena, keep, snapshot, unscoped


def test_a_cnn_a_transformer_and_an_rnn_get_the_same_gradients_from_poisoned_memory():
    output = succeeds(python(Path(__file__).with_name("spilling.py"), TORCHARENA="poison"))
    assert output.split() == ["cnn", "transformer", "rnn"]


def test_a_step_that_fails_under_a_limit_fits_with_spill_pass_after_pass():
    model, x = chain()
    expected = train(model, x)
    with pytest.raises(torch.OutOfMemoryError), arena(limit=LIMIT):
        train(model, x)
    for _ in range(3):
        with arena(limit=LIMIT, spill=True) as block:
            assert same_bits(train(model, x), expected)
        assert block.stats.peak_bytes <= LIMIT and block.stats.live_bytes == 0
        assert (DEPTH - 7) * MIB <= moved(block) <= 2 * DEPTH * MIB


def test_a_step_that_fits_opens_no_file_even_after_a_larger_one_on_its_line(tmp_path):
    model, x = chain()
    for rows, fits in (x, False), (x[:1000], True), (x, False):
        with arena(limit=LIMIT, spill=tmp_path) as block:
            loss = model(rows).sum()
            assert bool(open_files(tmp_path)) != fits and not list(tmp_path.iterdir())
            loss.backward()
        assert bool(moved(block)) != fits and has_no_file(tmp_path)


def test_a_step_that_cannot_fit_says_what_spilling_did():
    model, x = chain()
    with pytest.raises(
        torch.OutOfMemoryError, match=r"Spilling has moved out \d.* aten::\w+ is using it"
    ):
        with arena(limit=5 * MIB // 2, spill=True):
            train(model, x)


def test_a_request_above_the_limit_moves_nothing():
    x = leaf()
    with arena(limit=LIMIT, spill=True) as block:
        y = x.exp().sum()
        with pytest.raises(torch.OutOfMemoryError):
            mebibytes(8)
    assert moved(block) == 0


@pytest.mark.parametrize(
    "hold",
    [
        lambda it: it,
        lambda it: it[1:],
        torch.Tensor.detach,
        torch.Tensor.untyped_storage,
        lambda it: it.detach().numpy(),
        lambda it: torch.utils.dlpack.to_dlpack(it.detach()),
        lambda it: StorageWeakRef(it.untyped_storage()),
        lambda it: torch._lazy_clone(it.detach()),
        lambda it: it.grad_fn._saved_result,
    ],
)
def test_a_tensor_moves_whatever_holds_it_and_keeps_its_address(hold):
    x = leaf()
    with arena(limit=LIMIT, spill=True) as block:
        y = x.exp()
        loss, address, holder = y.sum(), y.data_ptr(), hold(y)
        del y
        push_everything_out()
        assert moved(block) == MIB and block.stats.live_bytes < 1024
        assert ctypes.string_at(address, MIB) == x.exp().detach().numpy().tobytes()
        loss.backward()
    assert torch.equal(x.grad, x.exp())


@isolated
def test_snapshots_hold_nothing_back_whether_kept_or_taken_meanwhile():
    (model, x), done = chain(), threading.Event()
    expected = train(model, x)

    def look():
        for _ in range(rounds(3)):
            time.sleep(0.05)
            snapshot()
        done.set()

    with arena(limit=LIMIT, spill=True):
        y = model[:3](x)
        kept = snapshot()
        loss = model[3:](y).square().mean()
        del y
        push_everything_out()
        loss.backward()
    assert kept.groups and same_bits(gradients(model), expected)
    threading.Thread(target=look).start()
    while not done.is_set():
        with arena(limit=LIMIT, spill=True):
            assert same_bits(train(model, x), expected)


def test_many_spilled_arenas_with_live_graphs_share_a_file(tmp_path):
    x = torch.randn(256, generator=torch.Generator().manual_seed(0), requires_grad=True)
    with arena(limit="16KiB", spill=tmp_path):
        y = x
        for _ in range(200):
            with arena(limit="16KiB", spill=tmp_path):
                y = y.tanh()
        assert len(open_files(tmp_path)) == 1
        y.sum().backward()
    plain = functools.reduce(lambda y, _: y.tanh(), range(200), x).sum()
    assert same_bits([x.grad], torch.autograd.grad(plain, x))


def test_backward_works_on_another_thread_and_after_the_block(tmp_path):
    model, x = chain()
    expected = train(model, x)
    with arena(limit=LIMIT, spill=tmp_path):
        loss = model(x).square().mean()
        (thread := threading.Thread(target=loss.backward)).start()
        thread.join()
        assert same_bits(gradients(model), expected)
        later = keep(model(x).square().mean())
    assert open_files(tmp_path)
    later.backward()
    assert same_bits(gradients(model), expected) and has_no_file(tmp_path)


@isolated
def test_threads_run_backward_through_one_graph_while_its_arena_makes_room():
    model, x = chain()
    expected, weights, found = train(model, x), list(model.parameters()), []

    def backward():
        found.extend(torch.autograd.grad(loss, weights, retain_graph=True) for _ in range(4))

    with arena(limit=LIMIT, spill=True):
        loss = model(x).square().mean()
        threads = [threading.Thread(target=backward) for _ in range(2)]
        with unscoped():  # or their gradients would count in the limit that is being filled
            for thread in threads:
                thread.start()
        while any(thread.is_alive() for thread in threads):
            try:
                push_everything_out()
            except torch.OutOfMemoryError:
                time.sleep(0.001)
    assert len(found) == 8 and all(same_bits(it, expected) for it in found)


@isolated
def test_a_forked_child_and_its_parent_each_finish_the_step(tmp_path):
    torch.set_num_threads(1)
    model, x = chain()
    expected, (wait, go) = train(model, x), os.pipe()

    def finish(loss):
        loss.backward()
        is_right = same_bits(gradients(model), expected)
        train(model, -x)  # other values, for the space in the file
        return is_right and same_bits(train(model, x), expected)

    for child_is_first in True, False:
        with arena(limit=LIMIT, spill=tmp_path):
            loss = model(x).square().mean()
            if (child := os.fork()) == 0:
                try:
                    os._exit(0 if os.read(wait, 1) and finish(loss) else 2)
                finally:
                    os._exit(1)
            assert child_is_first or finish(loss)
            os.write(go, b".")
            assert os.waitpid(child, 0)[1] == 0
            assert not child_is_first or finish(loss)
        assert has_no_file(tmp_path)


@isolated
def test_a_full_disk_names_the_folder_and_loses_no_tensor(tmp_path):
    model, x = chain()
    expected, (_, most) = train(model, x), resource.getrlimit(resource.RLIMIT_FSIZE)
    for _ in range(2):
        with arena(limit=LIMIT, spill=tmp_path):
            resource.setrlimit(resource.RLIMIT_FSIZE, (2 * MIB + 4096, most))
            y, done = x, 0
            with pytest.raises(torch.OutOfMemoryError, match=f"{tmp_path} failed: File too large"):
                for layer in model:
                    y, done = layer(y), done + 1
            resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
            model[done:](y).square().mean().backward()
        assert same_bits(gradients(model), expected)
        assert has_no_file(tmp_path)


def test_a_file_that_cannot_be_read_ends_the_process_and_gives_no_value(tmp_path):
    source = f"""
        import os, torch
        from spilling import open_files
        from torcharena import arena
        with arena(limit="2MiB", spill={str(tmp_path)!r}):
            first, second = torch.ones(400_000), torch.ones(400_000)
            del second
            os.truncate(min(open_files({str(tmp_path)!r})), 0)
            print(first.add_(1).sum())
    """
    ended = program(source, PYTHONPATH=str(Path(__file__).parent))
    assert (ended.returncode, ended.stdout) == (-signal.SIGBUS, "")


@isolated
def test_a_loop_reuses_its_file_which_closes_by_itself_afterwards(tmp_path):
    model, x = chain()
    files = []
    for _ in range(3):
        with arena(limit=LIMIT, spill=tmp_path):
            train(model, x)
            files.append(open_files(tmp_path))
    assert len(files[0]) == 1 and files == files[:1] * 3
    while open_files(tmp_path):
        time.sleep(0.1)


@isolated
def test_a_process_that_can_open_no_more_files_is_told_so(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with pytest.raises(OSError, match="Too many open files"):
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
            arena(limit=LIMIT, spill=tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_model_that_is_compiled_whole_spills():
    model, x = chain()
    compiled = torch.compile(model, backend="aot_eager")
    expected = train(compiled, x)
    with arena(limit=LIMIT, spill=True) as block:
        assert same_bits(train(compiled, x), expected)
    assert moved(block) >= (DEPTH - 7) * MIB


@isolated
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_step_that_is_cut_short_leaves_no_file_and_no_wrong_value(tmp_path, error):
    def fail(*_):
        signal.raise_signal(signal.SIGINT) if error is KeyboardInterrupt else 1 / 0

    signal.signal(signal.SIGINT, signal.default_int_handler)
    model, x = chain()
    expected = train(model, x)
    for register in model[10].register_forward_hook, model[6].register_full_backward_hook:
        for _ in range(2):
            with pytest.raises(error), register(fail), arena(limit=LIMIT, spill=tmp_path) as block:
                train(model, x)
            gc.collect()
            assert moved(block) and has_no_file(tmp_path)
        model.zero_grad()
        with arena(limit=LIMIT, spill=tmp_path):
            assert same_bits(train(model, x), expected)


def test_freeing_a_graph_closes_its_file(tmp_path):
    (model, x), losses = chain(), []
    with arena(limit=LIMIT, spill=tmp_path, free_graphs=True) as block:
        losses.append(model(x).sum())
        assert open_files(tmp_path)
    assert has_no_file(tmp_path) and block.stats.live_bytes < 1024
    with pytest.raises(ReleasedError):
        losses[0].backward()


def test_a_census_and_release_all_bring_nothing_back():
    model, x = chain()
    expected = train(model, x)
    with arena(limit=LIMIT, spill=True, release="all") as block:
        loss = keep(model(x).square().mean())
        push_everything_out()
        before = moved(block)
        block._census(None, True)
    assert moved(block) == before and block.stats.live_bytes < 1024
    loss.backward()
    assert same_bits(gradients(model), expected)


def test_spill_serves_inner_arenas_and_a_tighter_limit_outside():
    model, x = chain()
    expected = train(model, x)
    with arena(limit=LIMIT) as outer, arena(limit="1GiB", spill=True) as block, arena():
        assert same_bits(train(model, x), expected)
    assert moved(block) and outer.stats.peak_bytes <= LIMIT


def test_an_enclosing_arena_spills_what_an_inner_one_left():
    model, x = chain()
    expected = train(model, x)
    with arena(limit=LIMIT, spill=True):
        with arena(limit=LIMIT, spill=True) as inner:
            loss = inner.escape(model(x).square().mean())
        push_everything_out()
        loss.backward()
    assert same_bits(gradients(model), expected)


def test_a_dry_run_says_that_it_would_have_spilled():
    with pytest.warns(ArenaWarning, match="would have had to spill"):
        with arena(limit=LIMIT, spill=True, dry_run=True) as block:
            train(*chain())
    assert moved(block) == 0


def test_bad_arguments_are_named(tmp_path):
    with pytest.raises(TypeError, match="spill must be True, False or a folder, not int"):
        arena(limit=LIMIT, spill=1)
    with pytest.raises(FileNotFoundError, match="missing"):
        arena(limit=LIMIT, spill=tmp_path / "missing")
    with pytest.raises(NotADirectoryError, match="is not a folder"):
        arena(limit=LIMIT, spill=__file__)
    with pytest.raises(OSError, match="spill=''"):
        arena(limit=LIMIT, spill="")
    arena(spill=False)
