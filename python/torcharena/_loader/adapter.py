"""Chooses the adapter for the running torch."""

import os
import re
from pathlib import Path

from . import assumptions, cache, checks, trial

# Only a built wheel has this folder, so a checkout cannot pick up adapters of older sources.
SHIPPED = Path(__file__).with_name("adapters")
# Nightlies and vendors' builds may differ from the release whose number they carry.
RELEASE = r"\d+\.\d+\.\d+(\.post\d+)?(\+cpu|\+cu\d+)?"


def find() -> Path:
    """Compiles one if need be. A neighbouring version's would load, and then be wrong."""
    import torch

    if on_trial := os.environ.get(trial.VARIABLE):
        assumptions.check()
        return Path(on_trial)
    # The cache comes first, so that `build-adapter --force` can replace a shipped adapter.
    if os.path.isfile(cached := cache.entry()):
        return cache.verified(cached)
    shipped = SHIPPED / "torch-{}.{}.so".format(*checks.torch_minor())
    if re.fullmatch(RELEASE, torch.__version__) and shipped.exists():
        return shipped
    return cache.verified(cache.build())
