"""Finds what would die with some objects, without letting go of them."""

import gc
import sys
import types
from collections import Counter
from collections.abc import Iterable

import torch

from .._loader.extension import native

# Everything can be reached through these, and they outlive any one holder.
_LASTING = (type, types.ModuleType, types.CodeType)


def held_only_by(roots: list[object], boundary: tuple[type, ...] = ()) -> list[object]:
    """The tensors and handles that are among the roots, or are alive only through them.

    As in the collector, an object is held from outside if it has more references than those that
    the roots lead to. Instances of `boundary` are not looked into.
    """
    gc.collect()
    objects, edges = _graph(roots, _LASTING + boundary)
    inside = Counter(target for targets in edges.values() for target in targets)
    root_ids = set(map(id, roots))
    # The two others are that of `objects`, and the argument's.
    work = [it for it in objects if sys.getrefcount(objects[it]) > inside[it] + 2]
    outside = set()
    while work:
        if (key := work.pop()) not in outside and key not in root_ids:
            outside.add(key)
            work += edges[key]
    kinds = torch.Tensor | native.Handle
    return [it for key, it in objects.items() if key not in outside and issubclass(type(it), kinds)]


def _graph(
    roots: Iterable[object], opaque: tuple[type, ...]
) -> tuple[dict[int, object], dict[int, list[int]]]:
    modules = list(sys.modules.values())
    namespaces = {id(vars(it)) for it in modules if type(it) is types.ModuleType}

    def matters(item: object) -> bool:
        is_followed = gc.is_tracked(item) or issubclass(type(item), torch.Tensor)
        return is_followed and not issubclass(type(item), opaque) and id(item) not in namespaces

    objects, edges, work = {}, {}, list(filter(matters, roots))
    while work:
        if id(item := work.pop()) not in objects:
            referents = list(filter(matters, gc.get_referents(item)))
            objects[id(item)], edges[id(item)] = item, list(map(id, referents))
            work += referents
    return objects, edges
