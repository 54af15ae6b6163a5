"""What to do about a leak. A remedy is given only for a cause that the census has seen."""

from collections.abc import Sequence
from itertools import pairwise

from .. import _native as native
from .thresholds import LEAK_PASSES
from .weights import is_mostly_graph

REMEDIES = {
    "atexit": "atexit holds it until the program ends. Call atexit.unregister() when you are done.",
    "autocast": "Until its outermost block ends, autocast keeps each leaf that it casts. "
    "Pass cache_enabled=False, or call torch.clear_autocast_cache().",
    "cache": "An lru_cache holds it. Give the cache a small maxsize, or call its cache_clear().",
    "cycle": "itertools.cycle saves every item of its first lap. Loop over the source instead.",
    "drop": "Drop the reference when you are done with it.",
    "drop or keep": "Drop the reference when you are done with it, "
    "or keep() it if it is meant to stay.",
    "garbage": "Only a reference cycle holds it. Break the cycle, or call gc.collect().",
    "grad": "It holds its gradient. Set .grad to None when you are done with it.",
    "grad graph": "Its .grad has a graph, as after backward(create_graph=True). "
    "Use torch.autograd.grad, or set .grad to None.",
    "graph": "It holds an autograd graph. Store .detach() or .item(), "
    "or keep() it if a later backward needs that graph.",
    "graph and view": "It holds an autograd graph, and a small view pins its whole base. "
    "Store .detach().clone().",
    "graph in place": "It holds an autograd graph that each in-place change extends. "
    "Call .detach() or .item() on what you add to it or write into it.",
    "hook": "A hook was never removed. Call .remove() on the handle that registering it returned.",
    "native": "No Python object refers to it. Have the native code that it was passed to let go.",
    "numpy": "A NumPy array pins the tensor that it came from. Store a .copy() of it.",
    "output": "IPython keeps the result of each cell. End the cell with a semicolon.",
    "state": "Parameters keep being added. Delete the modules that you are done with.",
    "swelling": "It is replaced by ever larger tensors. "
    "Keep only the part or the total that you need.",
    "traceback": "A stored exception holds the variables of its frames. "
    "Store its text, or call traceback.clear_frames(error.__traceback__).",
    "view": "A small view pins its whole base, as a deep copy of one does. Store a .clone() of it.",
}
FREE_GRAPHS = " Or pass free_graphs=True."

_GRAPH_PINS = (native.PinnedBy.GRAD, native.PinnedBy.GRAPH)
_PINS = {native.PinnedBy.VIEW: "view", native.PinnedBy.NUMPY: "numpy", native.PinnedBy.GRAD: "grad"}


def remedy(found: native.Finding, *, may_free_graphs: bool = False, swells: bool = False) -> str:
    """`may_free_graphs`: an arena without that flag made it. `swells`: it grew in size alone."""
    cause = _cause(found, swells)
    # The flag frees the graphs of what a pass made, and not of what it changed.
    flag_cures = may_free_graphs and found.is_made_anew and cause in ("graph", "grad graph")
    return REMEDIES[cause] + (FREE_GRAPHS if flag_cures else "")


def _cause(found: native.Finding, swells: bool) -> str:
    # Such a gradient and its leaf hold each other, whoever else lets go.
    if found.has_grad_graph and (found.pinned_by in _GRAPH_PINS or is_mostly_graph(found)):
        return "grad graph"
    holder, collection = found.holder, found.collection
    if holder is None:
        return "native"
    if (native.Access.ATTRIBUTE, "__traceback__") in holder.steps:
        return "traceback"
    if _subscripted(holder.steps[:1], holder.name) == ["Out"]:
        return "output"
    # Where the paths part further on, what grows is a container that those holders only lead to.
    passed = []
    if collection and collection.steps and collection.steps[-1][0] != native.Access.HIDDEN:
        passed = _known_holders(collection)
    for cause in _known_holders(holder):
        if cause not in passed:
            return cause
    if is_mostly_graph(found):
        if not found.is_made_anew:
            return "graph in place"
        return "graph and view" if found.is_small_view else "graph"
    if found.is_state:
        # What an optimizer keeps is state too, and is no parameter.
        return "drop" if "state" in _subscripted(holder.steps) else "state"
    if found.pinned_by in _PINS and found.pinned_bytes > found.direct_bytes:
        return _PINS[found.pinned_by]
    if swells and found.count < LEAK_PASSES:
        return "swelling"
    return "drop or keep" if found.born and found.members == native.Members.TENSORS else "drop"


def _known_holders(path: native.Holder) -> list[str]:
    """The holders on a path that have remedies of their own."""
    is_on_path = {
        "atexit": path.root == native.Root.EXIT_CALLBACK,
        "autocast": path.root == native.Root.AUTOCAST_CACHE,
        "hook": any(name.endswith("_hooks") for name in _subscripted(path.steps, path.name)),
        "cycle": (native.Access.HIDDEN, "itertools.cycle") in path.steps,
        "cache": (native.Access.HIDDEN, "lru_cache") in path.steps,
        "garbage": path.root == native.Root.GARBAGE,
    }
    return [cause for cause in is_on_path if is_on_path[cause]]


def _subscripted(steps: Sequence[tuple[native.Access, str]], root: str = "") -> list[str]:
    """The names that an index or a key follows."""
    pairs = pairwise([(native.Access.ATTRIBUTE, root), *steps])
    return [name for (_, name), (access, _) in pairs if access == native.Access.ITEM]
