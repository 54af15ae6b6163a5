"""Devices as users name them. Nothing here starts CUDA."""

from typing import TypeAlias

import torch

Device: TypeAlias = str | torch.device


def resolve(device: Device) -> Device:
    """Puts the current device's index on a bare "cuda", as torch would."""
    if str(device) != "cuda":
        return device
    return f"cuda:{torch.cuda.current_device() if torch.cuda.is_initialized() else 0}"


def cached_by_torch(device: Device) -> int:
    """What torch's caching allocator holds on a GPU, in use or idle."""
    device = torch.device(device)
    has_cache = (
        device.type == "cuda"
        and torch.cuda.is_initialized()
        and device.index < torch.cuda.device_count()
        and torch.cuda.get_allocator_backend() != "pluggable"
    )
    return torch.cuda.memory_reserved(device) if has_cache else 0
