"""A small GPT, trained with one common mistake. It knows nothing of torcharena. Run it as:

torcharena run --html memory.html examples/train_gpt.py
"""

import inspect

import torch
from torch import nn
from torch.nn import functional as F

WIDTH, HEADS, LAYERS, CONTEXT, BATCH, STEPS = 256, 4, 4, 128, 16, 12


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        hidden = F.gelu(self.up(x))
        return self.down(hidden)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.norm2, self.mlp = nn.LayerNorm(WIDTH), Mlp()

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Gpt(nn.Module):
    def __init__(self, vocabulary=768):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Linear(WIDTH, vocabulary)

    def forward(self, ids):
        return self.head(self.blocks(self.tokens(ids) + self.positions.weight))


def main():
    corpus = torch.tensor(list(inspect.getsource(inspect).encode()))
    windows = corpus.unfold(0, CONTEXT + 1, 1)
    model, predictions = Gpt(), []
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(STEPS):
        batch = windows[torch.randint(len(windows), (BATCH,))]
        logits = model(batch[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        # The mistake: each of these small views keeps all of its step's logits alive.
        predictions.append(logits.detach()[:, -1])
    print(f"The loss is {loss.item():.2f} after {len(predictions)} steps.")


if __name__ == "__main__":
    main()
