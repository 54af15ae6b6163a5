"""Finds what would die with some objects, without letting go of them."""

import contextlib
import gc
import sys
import types
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .._loader.extension import native

# Everything can be reached through these, and they outlive any one holder.
_LASTING = (type, types.ModuleType, types.CodeType)


def held_only_by(roots: list[object], boundary: tuple[type, ...] = ()) -> list[object]:
    """The tensors and handles that are among the roots, or are alive only through them and their
    autograd graphs.

    As in the collector, an object is held from outside if it has more references than those that
    the roots lead to. Instances of `boundary` are not looked into.
    """
    gc.collect()
    objects, edges = _graph(roots, _LASTING + boundary)
    inside = Counter(target for targets in edges.values() for target in targets)
    root_ids = set(map(id, roots))
    work = [it for it in objects if _references(objects, it) > inside[it]]
    outside = set()
    while work:
        if (key := work.pop()) not in outside and key not in root_ids:
            outside.add(key)
            work += edges[key]
    kinds = torch.Tensor | native.Handle
    held = [it for key, it in objects.items() if key not in outside and issubclass(type(it), kinds)]
    saved = {id(it): it for it in _saved_by_graphs(held) if id(it) not in objects}
    return held + [saved[key] for key in saved if _references(saved, key) == 0]


def _references(objects: dict[int, Any], key: int) -> int:
    """Those from Python objects, other than `objects`."""
    # All of a tensor's native users, such as views and graphs, hold one reference together.
    is_used_natively = _is_tensor(objects[key]) and objects[key]._use_count() > 1
    return sys.getrefcount(objects[key]) - 2 - is_used_natively


def _is_tensor(item: Any) -> bool:
    return issubclass(type(item), torch.Tensor) and not native.is_released(item)


def _saved_by_graphs(held: list[Any]) -> Iterator[torch.Tensor]:
    """It reads each as it is stored, since unpacking one could run a checkpoint again."""
    seen, work = {None}, [it.grad_fn for it in held if _is_tensor(it)]
    while work:
        if (node := work.pop()) in seen:
            continue
        seen.add(node)
        work += [after for after, _ in node.next_functions]
        for name in dir(node):
            if name.startswith("_raw_saved_"):
                with contextlib.suppress(RuntimeError):  # backward has freed it
                    value = getattr(node, name)
                    parts = value if isinstance(value, tuple) else [value]
                    yield from filter(_is_tensor, (it.data for it in parts))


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
