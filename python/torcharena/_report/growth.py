"""Compares a group at one census with itself at another."""

from collections import defaultdict
from collections.abc import Iterable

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


def is_mostly_graph(found: native.Finding) -> bool:
    pinned = found.pinned_bytes if found.pinned_by == native.PinnedBy.GRAPH else 0
    return 0 < pinned + found.graph_nodes * NODE_BYTES >= weight(found) / 2


def uncharged_bytes(findings: Iterable[native.Finding]) -> int:
    """The host memory that the findings take outside the pool."""
    return sum(
        weight(it) - it.charged_bytes if it.device == "cpu" else it.graph_nodes * NODE_BYTES
        for it in findings
    )


def is_same_group(before: native.Finding, now: native.Finding) -> bool:
    """For two from one line and device. The shortest path to a container changes with the stack."""
    return before.pattern == now.pattern or (now.owner is not None and before.owner == now.owner)


def paired(
    before: Iterable[native.Finding], now: Iterable[native.Finding]
) -> list[tuple[native.Finding | None, native.Finding]]:
    """Each group of `now`, after what it was `before`."""
    by_line = defaultdict(list)
    for found in before:
        by_line[found.device, found.born].append(found)
    pairs = []
    for found in now:
        same = (it for it in by_line[found.device, found.born] if is_same_group(it, found))
        pairs.append((max(same, key=weight, default=None), found))
    return pairs


def is_filling(before: native.Finding, now: native.Finding) -> bool:
    """Whether it has only taken more of the slots that its container had already."""
    if not 0 < before.filled < now.filled or before.slots != now.slots:
        return False
    return weight(now) / now.filled <= 1.25 * weight(before) / before.filled
