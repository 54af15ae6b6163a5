"""A training step that fails under a limit, and then fits in it with `spill=True`."""

import torch
from torch import nn

from torcharena import arena

LIMIT, MIB = "64MiB", 1 << 20

torch.manual_seed(0)
layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True)
model = nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
batch = torch.randn(16, 128, 128)


def step():
    model.zero_grad()
    model(batch).square().mean().backward()
    return [weight.grad for weight in model.parameters()]


with arena() as plain:
    expected = plain.escape(step())
print(f"With no limit, the step takes {plain.stats.peak_bytes / MIB:.0f} MiB.")

try:
    with arena(limit=LIMIT):
        step()
except torch.OutOfMemoryError:
    print(f"With limit={LIMIT!r}, it raises torch.OutOfMemoryError.")

with arena(limit=LIMIT, spill=True) as fitted:
    found = fitted.escape(step())
verdict = "identical" if all(map(torch.equal, found, expected)) else "DIFFERENT"
print(
    f"With spill=True as well, it takes {fitted.stats.peak_bytes / MIB:.0f} MiB, "
    f"and the gradients are {verdict}."
)
