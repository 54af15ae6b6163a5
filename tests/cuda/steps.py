"""A step whose saved tensors can be checked on the double, for the tests of spilling."""

import torch

from support import MIB, same_bits

LAYERS, LIMIT = 16, 16 * MIB
# Not a power of two, so each goes in several pieces.
FLOATS = 5 * MIB // 8 + 3


class Layer(torch.autograd.Function):
    """Saves a copy of `value`, and in backward copies that to `found`. The double can do copies."""

    @staticmethod
    def forward(ctx, link, value, found):
        ctx.save_for_backward(value.clone())
        ctx.found = found
        return link.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.found.copy_(*ctx.saved_tensors)
        return gradient, None, None


class Step:
    def __init__(self, *devices):
        self.values = [torch.randn(FLOATS).to(it) for it in devices for _ in range(LAYERS)]
        self.found = [torch.empty(FLOATS, device=it.device) for it in self.values]
        torch.cuda.synchronize()

    def forward(self, streams=(None,)):
        link = torch.empty((), device="cuda", requires_grad=True)
        for layer, (value, found) in enumerate(zip(self.values, self.found, strict=True)):
            with torch.cuda.stream(streams[layer % len(streams)]):
                link = Layer.apply(link.to(value.device), value, found)
        return link

    def check(self):
        torch.cuda.synchronize()
        assert same_bits([it.cpu() for it in self.found], [it.cpu() for it in self.values])
        for found in self.found:
            found.copy_(torch.zeros(FLOATS))


def pinned(moment="current"):
    return torch.cuda.host_memory_stats().get(f"allocated_bytes.{moment}", 0)
