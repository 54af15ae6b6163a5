"""Plain PyTorch: trains a transformer whose weights, gradients and optimizer state take 1.5 GiB."""

import torch
from torch import nn

torch.manual_seed(0)
layer = nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True, norm_first=True)
model = nn.TransformerEncoder(layer, 8, enable_nested_tensor=False)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
inputs, targets = torch.randn(2, 2, 32, 1024)

for step in range(3):
    loss = (model(inputs) - targets).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.6f}", flush=True)
