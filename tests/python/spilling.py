"""Models, and a comparison with the same step unspilled, for the tests of `spill`."""

import contextlib
import os

import torch
from torch import nn

from support import MIB, same_bits
from torcharena import arena, keep, trim

# One activation of `chain` is 1 MiB.
ROWS, WIDTH, DEPTH, LIMIT = 4096, 64, 12, 7 * MIB
ACTIVATION = nn.Tanh


def cnn():
    def layer(inputs):
        return nn.Conv2d(inputs, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)

    layers = [it for inputs in [3] + [8] * 9 for it in layer(inputs)]
    return nn.Sequential(*layers, nn.MaxPool2d(2)), torch.randn(5, 3, 47, 47)


def transformer():
    layer = nn.TransformerEncoderLayer(32, 2, 128, activation="gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 6, enable_nested_tensor=False), torch.randn(12, 50, 32)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(16, 16), nn.GRU(16, 32, num_layers=6)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])[0]


def rnn():
    return Recurrent(), torch.randn(40, 48, 16)


def chain():
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), ACTIVATION()) for _ in range(DEPTH)]
    return nn.Sequential(*layers), torch.randn(ROWS, WIDTH)


def push_everything_out():
    """Asks for all the room that there is under `LIMIT`."""
    torch.empty(LIMIT - MIB // 2, dtype=torch.uint8)


def leaf():
    return torch.randn(MIB // 4, generator=torch.Generator().manual_seed(0)).requires_grad_()


def gradients(model):
    """Takes them from the model."""
    found = [weight.grad for weight in model.parameters()]
    model.zero_grad()
    return found


def train(model, x):
    model(x).square().mean().backward()
    return gradients(model)


def moved(block, device="cpu"):
    return block._spilled().get(device, 0)


def check_same_when_spilled(step, share=0.5, passes=1, **options):
    """`step` returns tensors. It is given this share of the memory that it would take."""
    torch.manual_seed(1)
    expected = step()
    with arena() as unlimited:
        step()
    limit = int(unlimited.stats.peak_bytes * share)
    for _ in range(passes):
        torch.manual_seed(1)
        with arena(limit=limit, spill=True, **options) as block:
            found = keep(step())
        assert same_bits(found, expected)
        assert moved(block) > 0 and block.stats.peak_bytes <= limit


def open_files(folder):
    """Their names, by descriptor."""
    targets = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            targets[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return {file: target for file, target in targets.items() if target.startswith(f"{folder}/")}


def has_no_file(folder):
    """One that holds no tensor closes by itself, some seconds later."""
    trim()
    return not open_files(folder) and not os.listdir(folder)


if __name__ == "__main__":
    for make in cnn, transformer, rnn:
        check_same_when_spilled(lambda made=make(): train(*made), share=0.4, passes=2)  # noqa: B008
        print(make.__name__)
