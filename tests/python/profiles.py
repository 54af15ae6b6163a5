"""What the tests of profiles share."""

from collections import Counter

from torch import nn


def sums(rows, key):
    found = Counter()
    for row in rows:
        found[key(row)] += row.bytes
    return found


def roles(rows):
    return sums(rows, lambda row: row.role)


def peak_of(block):
    rows = block.report().peak
    assert sum(row.bytes for row in rows) == block.stats.peak_bytes
    assert [row.bytes for row in rows] == sorted((row.bytes for row in rows), reverse=True)
    return rows


def line_of(row):
    return row.born and f"{row.born.file.rpartition('/')[2]}:{row.born.number}"


class Net(nn.Module):
    """On 256 rows, each activation is a mebibyte, and each weight four."""

    def __init__(self):
        super().__init__()
        layer = lambda: nn.Sequential(nn.Linear(1024, 1024, bias=False), nn.Tanh())  # noqa: E731
        self.layers = nn.ModuleList([layer(), layer()])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x
