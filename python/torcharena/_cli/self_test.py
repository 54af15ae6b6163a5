"""Uses each part of the adapter once. A wrong adapter may crash it, so give it its own process."""

import torch

from .._api import arena, is_released, keep, own
from .._errors import ReleasedError
from .._loader import checks


def _is_refused(tensor: torch.Tensor) -> bool:
    try:
        torch.add(tensor, 1)
    except ReleasedError:
        return True
    return False


def _release(is_on: bool) -> dict[str, bool]:
    with own(torch.nn.Linear(64, 64)) as model:
        inputs = torch.ones(8, 64)
        expected = model(inputs).detach()
        with arena() as block:
            output = model(inputs)
            copy = keep(output.detach().clone())
    return {
        "the result is unchanged": torch.equal(copy, expected),
        "a local is released": is_released(output) == is_on,
        "torch refuses a released tensor": _is_refused(output) == is_on,
        "the pool serves the arena": (block.stats.peak_bytes > 0) == is_on,
        "a closed model is released": is_released(model.weight),
    }


def _free_graphs(is_on: bool) -> dict[str, bool]:
    """Autograd's layouts change most between versions, and nothing else here reads them."""
    weight, stored = torch.ones(2, requires_grad=True), []
    older = weight * 2
    with arena(free_graphs=True):
        stored.append(older.exp().sin())
    (gradient,) = torch.autograd.grad(older.sum(), weight, retain_graph=True)
    try:
        torch.autograd.grad(stored[0].sum(), weight)
        has_raised = False
    except ReleasedError:
        has_raised = True
    return {
        "an older graph still works": gradient.tolist() == [2, 2],
        "backward through a freed graph raises": has_raised == is_on,
    }


def run() -> None:
    """Raises unless all is well."""
    is_on = checks.setting() != "off"
    claims = _release(is_on) | _free_graphs(is_on)
    if failed := [name for name, passed in claims.items() if not passed]:
        raise RuntimeError(f"it is not true that {' or that '.join(failed)}")
