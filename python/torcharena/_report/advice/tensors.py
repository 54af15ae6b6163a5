"""Changes to a program's tensors. Each one's saving comes from playing the trace again with it."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ... import _native as native
from ..thresholds import LEAK_BYTES, LONGEST_INTERMEDIATE, SLICES
from .lives import Life, Trace, main_line, peak_of, total
from .model import Advice

SAME = "Results do not change."
_KEEP_RESULTS = {"no_grad", "checkpointing", "loaded_twice"}


def for_trace(trace: Trace) -> Iterator[Advice]:
    """All that applies, however little it saves."""
    if trace.peak >= LEAK_BYTES:
        yield from filter(None, (rule(trace) for rule in _RULES))


def _advice(
    trace: Trace, kind: str, text: str, old: Sequence[Life], new: Sequence[Life] = ()
) -> Advice | None:
    if not old:
        return None
    saving, changes_results = trace.saving(old, new), kind not in _KEEP_RESULTS
    return Advice(kind, text, main_line(old), saving, changes_results, trace.device)


def _no_grad(trace: Trace) -> Advice | None:
    unused = [life for life in trace.saved if not trace.is_for_backward(life)]
    text = (
        "Autograd saved tensors here that no backward pass used. Unless you need their gradients, "
        f"run this under torch.no_grad() or torch.inference_mode(). {SAME}"
    )
    return _advice(trace, "no_grad", text, unused, [trace.unsaved(life) for life in unused])


def _layer_of(life: Life) -> tuple[str, int] | None:
    """The outermost list of modules that it was made in, and its place there."""
    path = (life.module or "").split(".")
    depth = next((depth for depth, name in enumerate(path) if name.isdecimal()), None)
    return None if depth is None else (".".join(path[:depth]), int(path[depth]))


def _recomputed(trace: Trace, runs: Iterator[Iterator[Life]]) -> tuple[list[Life], list[Life]]:
    """Each run keeps only its output, and makes the rest again as its backward begins."""
    old: list[Life] = []
    new: list[Life] = []
    for run in map(list, runs):
        largest = max(life.bytes for life in run)
        run.remove(next(life for life in reversed(run) if life.bytes >= largest / 8))
        again = min((life.died for life in run), default=math.inf)
        old += run
        new += map(trace.unsaved, run)
        new += [life._replace(born=again) for life in run if again < math.inf]
    return old, new


def _checkpointing(trace: Trace) -> Advice | None:
    saved = [(_layer_of(it), it) for it in trace.saved if trace.is_for_backward(it)]
    layers = [(layer, life) for layer, life in saved if layer]
    lists = list(dict.fromkeys(layer[0] for layer, _ in layers))

    def advice(length: int, how: str) -> Advice | None:
        runs = itertools.groupby(layers, lambda it: (it[0][0], it[0][1] // length))
        text = (
            f"Checkpoint {how}. Backward then computes their activations again. Results do not "
            "change, apart from the running statistics of batch normalization."
        )
        lives = ((life for _, life in run) for _, run in runs)
        return _advice(trace, "checkpointing", text, *_recomputed(trace, lives))

    # A module that has been put inside another since has had two names.
    lists = [name for name in lists if not any(it.endswith(f".{name}") for it in lists)]
    names = ", ".join(name or "the model" for name in lists[:6]) + ", ..." * (len(lists) > 6)
    each = advice(
        1,
        f"each module in {names}, with torch.utils.checkpoint.checkpoint(module, x, "
        "use_reentrant=False), or in Transformers with model.gradient_checkpointing_enable()",
    )
    if len(lists) != 1:
        return each
    # Where each module saves only its input, several must be wrapped together.
    count = max(layer[1] for layer, _ in layers) + 1
    segments = max(round(math.sqrt(count)), 2)
    together = advice(
        max(count // segments, 1),
        f"the modules in {names} in groups, with torch.utils.checkpoint.checkpoint_sequential("
        f"modules, {segments}, x, use_reentrant=False)",
    )
    is_better = together and together.saves_bytes > 1.5 * (each.saves_bytes if each else 0)
    return together if is_better else each


def _is_intermediate(trace: Trace, life: Life) -> bool:
    # One that the end has caught must be among the operands of the last operator.
    is_caught = life.died == math.inf and trace.is_cut_short and life.born in trace.last_operands
    died = trace.births[-1] if is_caught else life.died
    return life.role == "other" and not life.is_loaded and died - life.born <= LONGEST_INTERMEDIATE


def _by_sample(trace: Trace, saved: list[Life]) -> list[Life]:
    """With what else in a training step is in proportion to the batch."""
    return saved + [
        life
        for life in trace.lives
        if _is_intermediate(trace, life)
        or (life.is_born_in_backward and (life.has_died_in_backward or life.role == "activation"))
    ]


def _gradients(trace: Trace) -> list[Life]:
    return [life for life in trace.of_role("gradient") if not life.has_died_in_backward]


def _smaller_batch(trace: Trace) -> Advice | None:
    saved = [life for life in trace.saved if trace.is_for_backward(life)]
    if not saved or total(life for life in saved if life.is_one_sample) > total(saved) / 10:
        return None
    halved, gradients = _by_sample(trace, saved), _gradients(trace)
    # The first half's gradients are there all through the second.
    held = saved[0]._replace(bytes=peak_of(gradients), born=0, died=math.inf)
    new = [*(life.scaled(1 / 2) for life in halved), held]
    text = (
        "Run each batch in two halves, and call backward() on each before the optimizer's step. "
        "Results change by rounding, and by more with batch normalization."
    )
    advice = _advice(trace, "smaller_batch", text, halved + gradients, new)
    return advice and replace(advice, line=main_line(saved))


def _lower_precision(trace: Trace) -> Advice | None:
    weights = [life for life in trace.of_role("parameter") if life.is_float32]
    saved = [life for life in trace.saved if trace.is_for_backward(life)]
    if not saved and not trace.expects_backward and not trace.of_role("gradient"):
        if peak_of(weights) < trace.peak / 3:
            return None
        halved = weights + trace.saved + [it for it in trace.lives if _is_intermediate(trace, it)]
        text = "Make or load the model in bfloat16, not float32. Results change slightly."
        return _advice(trace, "lower_precision", text, halved, [it.scaled(1 / 2) for it in halved])
    if not saved or total(life for life in saved if life.is_float32) < total(saved) * 0.75:
        return None
    halved = _by_sample(trace, saved)
    casts = saved[0]._replace(bytes=peak_of(weights) / 2, born=0, died=math.inf)
    text = (
        f'Run the forward pass under torch.autocast("{trace.device.partition(":")[0]}", '
        "torch.bfloat16). Results change slightly."
    )
    new = [*(life.scaled(1 / 2) for life in halved), casts]
    advice = _advice(trace, "lower_precision", text, halved, new)
    return advice and replace(advice, line=main_line(saved))


def _lighter_optimizer(trace: Trace) -> Advice | None:
    lives = trace.of_role("optimizer")
    state = [
        life
        for life in lives
        if life.has_seen_backward
        or life.died == math.inf
        or (life.died >= trace.births[-1] and life.died - life.born > LONGEST_INTERMEDIATE)
    ]
    was_being_made = trace.is_cut_short and trace.lives[-1].role == "optimizer"
    if peak_of(state) < 1.5 * peak_of(_gradients(trace)) and not was_being_made:
        return None
    text = (
        f"The optimizer keeps {native.format_size(peak_of(state))} of state. "
        "torch.optim.Adafactor keeps almost none, and so does SGD without momentum. Results change."
    )
    # Adam's step has two temporaries of a weight's size at once, and Adafactor's has one.
    lasting = {life.born for life in state}
    temporaries = [life.scaled(1 / 2) for life in lives if life.born not in lasting]
    return _advice(trace, "lighter_optimizer", text, lives if state else [], temporaries)


def _loaded_twice(trace: Trace) -> Advice | None:
    weights = [life for life in trace.of_role("parameter") if not life.is_loaded]
    sizes, twins = Counter(life.bytes for life in weights), []
    for life in trace.of_role("other"):
        if life.is_loaded and sizes[life.bytes]:
            sizes[life.bytes] -= 1
            twins.append(life)
    if total(twins) < total(weights) / 2:
        return None
    return _advice(trace, "loaded_twice", LOADED_TWICE, twins)


LOADED_TWICE = (
    "The weights are held twice while they load. Build the model under "
    f'torch.device("meta"), and pass assign=True to load_state_dict. {SAME}'
)


def _slices(trace: Trace) -> Advice | None:
    passing = [life for life in trace.lives if _is_intermediate(trace, life)]
    largest = max(passing, key=lambda life: life.bytes, default=None)
    if largest is None or largest.bytes < trace.peak / 4:
        return None
    large = [life for life in passing if life.bytes > largest.bytes / SLICES]
    module = f" in {largest.module}" if largest.module else ""
    text = (
        f"One intermediate result{module} takes {native.format_size(round(largest.bytes))}. "
        f"Compute it in {SLICES} slices, or only the part that you use. "
        "Results change by rounding at most."
    )
    advice = _advice(trace, "slices", text, large, [life.scaled(1 / SLICES) for life in large])
    return advice and replace(advice, line=largest.line)


_RULES: list[Callable[[Trace], Advice | None]] = [
    _no_grad,
    _checkpointing,
    _smaller_batch,
    _lower_precision,
    _lighter_optimizer,
    _loaded_twice,
    _slices,
]
