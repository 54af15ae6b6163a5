"""Copies a value as far as is needed to leave its autograd graphs behind."""

import copy
import dataclasses
import operator
import types
from typing import Any

import torch

from .._api import is_released

_DEEPEST = 8


def without_graphs(value: object) -> object:
    """`value` itself if it has no graph. Other objects than containers are not looked into."""
    return _visit(value, 0, {})


def _visit(item: Any, depth: int, seen: dict[int, tuple[object, object]]) -> Any:
    """`seen` has each original beside its copy, so that its id stays its own."""
    if isinstance(item, torch.Tensor):
        return item if is_released(item) or item.grad_fn is None else item.detach()
    if depth == _DEEPEST or not (parts := _parts(item)):
        return item
    if id(item) not in seen:
        seen[id(item)] = item, item
        new = {key: _visit(part, depth + 1, seen) for key, part in parts.items()}
        if any(map(operator.is_not, new.values(), parts.values())):
            seen[id(item)] = item, _rebuilt(item, new)
    return seen[id(item)][1]


def _parts(item: Any) -> dict[Any, Any]:
    if isinstance(item, dict):
        return item
    if isinstance(item, list | tuple):
        return dict(enumerate(item))
    if isinstance(item, type | torch.nn.Module):
        return {}
    if dataclasses.is_dataclass(item):
        return {it.name: getattr(item, it.name, None) for it in dataclasses.fields(item)}
    has_fields = isinstance(item, types.SimpleNamespace | torch.distributions.Distribution)
    return vars(item) if has_fields else {}


def _rebuilt(item: Any, parts: dict[Any, Any]) -> object:
    if isinstance(item, tuple):
        return getattr(item, "_make", type(item))(tuple(parts.values()))
    copied = copy.copy(item)
    assign: Any = operator.setitem if isinstance(item, dict | list) else object.__setattr__
    for key, part in parts.items():
        assign(copied, key, part)
    return copied
