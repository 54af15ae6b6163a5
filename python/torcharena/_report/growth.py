"""Compares a group at one census with itself at another."""

import re
from collections.abc import Iterable, Sequence

from .._loader.extension import native

MIB = 1 << 20
# Less than this is not worth an alarm, and growth in fewer steps may be state being set up.
LEAK_BYTES = 32 * MIB
LEAK_STEPS = 4
# The smallest autograd node takes about this much of malloc's heap.
NODE_BYTES = 400


def weight(found: native.Finding) -> int:
    """Its bytes in tensors, and in the nodes of its graphs."""
    return found.direct_bytes + found.pinned_bytes + found.graph_nodes * NODE_BYTES


def is_bounded(found: native.Finding) -> bool:
    """LBFGS keeps its history in plain lists, which it trims to its `history_size`."""
    is_history = re.search(r"\['(old_dirs|old_stps|ro|al)'\]\[\d+\]$", found.holder or "")
    return found.is_bounded or (found.is_state and bool(is_history))


def is_mostly_graph(found: native.Finding) -> bool:
    pinned = found.pinned_bytes if found.pinned_by == native.PinnedBy.GRAPH else 0
    return 0 < pinned + found.graph_nodes * NODE_BYTES >= weight(found) / 2


def uncharged_bytes(findings: Iterable[native.Finding]) -> int:
    """The host memory that the findings take outside the pool."""
    return sum(
        weight(it) - it.charged_bytes if it.device == "cpu" else it.graph_nodes * NODE_BYTES
        for it in findings
    )


def paired(
    before: Iterable[native.Finding], now: Sequence[native.Finding]
) -> list[tuple[native.Finding | None, native.Finding]]:
    """Each group of `now`, after what it was `before`."""
    by_pattern = {(it.device, it.born, it.pattern): it for it in sorted(before, key=weight)}
    # The shortest path to a container changes with the stack.
    gone = by_pattern.keys() - {(it.device, it.born, it.pattern) for it in now}
    by_owner: dict[tuple[object, ...], native.Finding] = {
        (it.device, it.born, it.owner): it
        for key, it in by_pattern.items()
        if key in gone and it.owner
    }

    def earlier(found: native.Finding) -> native.Finding | None:
        line = found.device, found.born
        return by_pattern.get((*line, found.pattern)) or by_owner.get((*line, found.owner))

    return [(earlier(found), found) for found in now]


def is_filling(before: native.Finding, now: native.Finding) -> bool:
    """Whether it has only taken more of the slots that its container had already."""
    if not 0 < before.filled < now.filled or before.slots != now.slots:
        return False
    return weight(now) / now.filled <= 1.25 * weight(before) / before.filled
