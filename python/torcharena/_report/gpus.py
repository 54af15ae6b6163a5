"""What `nvidia-smi` shows for a process, in parts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from .. import _native as native

# Each with what a reader is told of it.
PARTS = {
    "tensors": "tensors and workspaces, older ones too",
    "idle_cache": "what torch keeps for later tensors, and trim() gives back",
    "fragmentation": "gaps beside tensors, which torch cannot give back",
    "context": "CUDA's context and kernels, and what libraries take from CUDA directly",
}


@dataclass(frozen=True)
class Gpu:
    """One process's memory there, at its highest."""

    device: str
    parts: Mapping[str, int]
    # The driver had no figure for the process, so `context` has those that share the GPU.
    has_other_processes: bool

    @classmethod
    def of(cls, facts: Mapping[str, Any]) -> Self:
        parts = {part: facts[part] for part in PARTS}
        return cls(facts["device"], parts, facts["has_other_processes"])

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())

    def meaning(self, part: str) -> str:
        is_shared = part == "context" and self.has_other_processes
        return PARTS[part] + ", with any other processes" * is_shared

    def text_lines(self, where: str) -> Iterator[str]:
        size = native.format_size
        yield f"In nvidia-smi, {self.device}{where} reached {size(self.peak_bytes)}:"
        for part, amount in self.parts.items():
            yield f"  {size(amount):>10}  {part.replace('_', ' '):<13}  {self.meaning(part)}"
