"""What a group weighs."""

from collections.abc import Iterable

from .. import _native as native
from .thresholds import NODE_BYTES, TENSOR_BYTES


def weight(found: native.Finding) -> int:
    """Its bytes in tensors, and in the nodes of its graphs."""
    return found.direct_bytes + found.pinned_bytes + found.graph_nodes * NODE_BYTES


def parts(found: native.Finding) -> int:
    return found.count + found.pinned_count + found.graph_nodes


def is_mostly_graph(found: native.Finding) -> bool:
    pinned = found.pinned_bytes if found.pinned_by == native.PinnedBy.GRAPH else 0
    return 0 < pinned + found.graph_nodes * NODE_BYTES >= weight(found) / 2


def uncharged_bytes(findings: Iterable[native.Finding]) -> int:
    """The host memory that the findings take outside the pool."""
    return sum(
        (weight(it) - it.charged_bytes if it.device == "cpu" else it.graph_nodes * NODE_BYTES)
        + it.count * TENSOR_BYTES * (it.members == native.Members.TENSORS)
        for it in findings
    )
