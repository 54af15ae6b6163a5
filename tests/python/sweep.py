"""Refuses each allocation in turn, across torch's database of operators. `make sweep` runs it all.

It calls each plainly, with `out=`, in place and with backward, and on sparse matrices too. After
each refusal every tensor must be whole, a retry must give plain torch's bits, and no bytes may stay
charged. Each operator runs in a process of its own, since it might crash.
"""

import argparse
import ctypes
import gc
import inspect
import os
import random
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

from torcharena import Budget

PATIENCE = 600
# Beyond this many allocations in one call, a seeded choice of them is refused.
MOST_REFUSALS = 200


def load_chooser():
    with Budget(None):  # our allocator must be in place first
        pass
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("refuse.c"), Path(folder, "refuse.so")
        flags = ["-O1", "-shared", "-fPIC", "-fexceptions"]
        subprocess.run(["cc", *flags, source, "-o", library, "-ldl"], check=True)
        chooser = ctypes.CDLL(str(library))
    assert chooser.install() == 0
    chooser.choose.restype, chooser.choose.argtypes = ctypes.c_long, [ctypes.c_long]
    return chooser.choose


def tensors_in(*values):
    return [it for it in tree_leaves(values) if isinstance(it, torch.Tensor)]


def dense_parts(tensor):
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor]


def fits_its_storage(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    end = (tensor.storage_offset() + last + 1) * tensor.element_size()
    return tensor.numel() == 0 or end <= tensor.untyped_storage().nbytes()


def is_whole(tensor):
    parts = dense_parts(tensor)
    if not all(map(fits_its_storage, parts)):
        return False
    if tensor.layout == torch.sparse_coo:
        torch._validate_sparse_coo_tensor_args(*parts, tensor.shape, tensor.is_coalesced())
    elif tensor.layout != torch.strided:
        torch._validate_sparse_compressed_tensor_args(*parts, tensor.shape, tensor.layout)
    return True


def bits(result):
    def of(value):
        if not isinstance(value, torch.Tensor):
            return repr(value)
        flat = [it.resolve_conj().resolve_neg().flatten() for it in dense_parts(value.detach())]
        copies = [torch.empty(it.shape, dtype=it.dtype).copy_(it) for it in flat]
        return value.shape, [it.view(torch.uint8).numpy().tobytes() for it in copies]

    return [of(it) for it in tree_leaves(result)]


def variants(operator, sample, layout):
    """Each gives a call with fresh arguments of its own, and the tensors that it is given."""

    def fresh(grad=False):
        def copy(it):
            if not isinstance(it, torch.Tensor):
                return it
            if layout and it.layout == torch.strided and it.dim() == 2:
                return (it.detach() * (it > 0)).to_sparse(layout=layout)
            return it.detach().clone().requires_grad_(grad and it.requires_grad)

        return tree_map(copy, ((sample.input, *sample.args), sample.kwargs))

    def plain():
        arguments, keywords = fresh()
        return lambda: operator(*arguments, **keywords), tensors_in(arguments, keywords)

    def in_place():
        arguments, keywords = fresh()
        call = lambda: operator.inplace_variant(*arguments, **keywords)  # noqa: E731
        return call, tensors_in(arguments, keywords)

    def emptied(it):
        return it.new_empty(0) if it.layout == torch.strided else it.clone().zero_()

    def into_empty_tensors():
        arguments, keywords = fresh()
        out = tree_map(emptied, operator(*arguments, **keywords))
        out = tuple(out) if isinstance(out, tuple) else out
        call = lambda: operator(*arguments, **keywords, out=out)  # noqa: E731
        return call, tensors_in(arguments, keywords, out)

    def with_backward():
        arguments, keywords = fresh(grad=True)
        leaves = [it for it in tensors_in(arguments, keywords) if it.requires_grad]

        def call():
            outputs = [
                it for it in tensors_in(operator(*arguments, **keywords)) if it.requires_grad
            ]
            seeds = [torch.ones_like(it) for it in outputs]
            return torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)

        return call, tensors_in(arguments, keywords)

    offered = {"plain": plain}
    offered |= {"out=": into_empty_tensors} if operator.supports_out else {}
    # A Python function is several operators, and the earlier ones are not undone.
    is_native = operator.inplace_variant and not inspect.isfunction(operator.inplace_variant)
    offered |= {"in place": in_place} if is_native else {}
    offered |= {"backward": with_backward} if operator.supports_autograd and not layout else {}
    return {f"{name}, {layout or 'dense'}": make for name, make in offered.items()}


def seeded(call):
    torch.manual_seed(0)
    return call()


def refuse_each(make, choose, is_repeatable, counts):
    try:
        expected = bits(seeded(make()[0]))
    except Exception:
        counts["calls that plain torch rejects"] += 1
        return
    is_repeatable &= bits(seeded(make()[0])) == expected
    call = make()[0]
    choose(1 << 40)
    seeded(call)
    numbers = range(1, (1 << 40) - choose(0) + 1)
    counts["calls"] += 1
    for number in random.Random(0).sample(numbers, min(len(numbers), MOST_REFUSALS)):
        (call, given), budget = make(), Budget("1GiB")
        try:
            with budget:
                choose(number)
                seeded(call)
        except Exception:
            assert budget.stats.refusals, "it failed without a refusal"
        finally:
            choose(0)
        counts["refusals"] += budget.stats.refusals
        assert all(map(is_whole, given)), f"allocation {number}: a tensor is not whole"
        retried = bits(seeded(call))
        assert retried == expected or not is_repeatable, f"allocation {number}: the retry differs"
        counts["retries that are not comparable"] += not is_repeatable
        del call, given
        if budget.stats.live_bytes:
            gc.collect()
        assert not budget.stats.live_bytes, f"allocation {number}: bytes stay charged"


def sweep(operator, choose, most_samples, counts):
    supported = operator.supported_dtypes("cpu")
    dtype = torch.float32 if torch.float32 in supported else min(supported, key=str, default=None)
    if dtype is None:
        return
    needs_grad = operator.supports_autograd and (dtype.is_floating_point or dtype.is_complex)
    is_repeatable = not getattr(operator, "has_nondeterministic_output", "empty" in operator.name)
    samples = list(operator.sample_inputs("cpu", dtype, requires_grad=needs_grad))
    for sample in random.Random(0).sample(samples, min(len(samples), most_samples)):
        has_matrix = any(it.dim() == 2 for it in tensors_in(sample.input))
        layouts = [None, *[torch.sparse_coo, torch.sparse_csr] * has_matrix]
        for name, make in (
            it for layout in layouts for it in variants(operator, sample, layout).items()
        ):
            try:
                refuse_each(make, choose, is_repeatable, counts)
            except Exception as error:
                error.add_note(f"in the {name} variant, of {sample.summary()}")
                raise


def sweep_apart(operator, choose, most_samples):
    """Returns the counts, or `None` after a failure."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(PATIENCE)
            sweep(operator, choose, most_samples, counts := Counter())
            os.write(writing, "\n".join(counts.elements()).encode())
            os._exit(0)
        except BaseException:
            traceback.print_exc(limit=-2)
            os._exit(1)
    os.close(writing)
    with open(reading) as pipe:
        counts = Counter(pipe.read().splitlines())
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code:
        print(f"FAILED with {code}: {operator.full_name}", file=sys.stderr, flush=True)
    return None if code else counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these operators")
    parser.add_argument("--operators", type=int, default=len(op_db), help="a seeded choice")
    parser.add_argument("--samples", type=int, default=1 << 30, help="the most for each operator")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    chosen = [it for it in op_db if it.full_name in options.names]
    chosen = chosen or random.Random(0).sample(op_db, options.operators)
    choose = load_chooser()
    gc.freeze()
    results = [sweep_apart(operator, choose, options.samples) for operator in chosen]
    totals = sum(filter(None, results), Counter())
    print(f"{len(chosen)} operators, {results.count(None)} failed:", dict(totals))
    return None in results or not totals["refusals"]


if __name__ == "__main__":
    sys.exit(main())
