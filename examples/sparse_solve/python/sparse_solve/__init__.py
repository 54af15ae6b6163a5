"""A differentiable sparse linear solve."""

import torch  # noqa: F401  # the extension needs libtorch to be loaded already

from ._native import solve

__all__ = ["solve"]
