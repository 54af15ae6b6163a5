"""DDP and FSDP2 with an arena around each step.

torchrun --standalone --nproc-per-node=2 examples/distributed.py
"""

import contextlib

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from torcharena import arena


def sharded(model):
    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def train(wrap, scope):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4)))
    optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(distributed.get_rank())
    for _ in range(10):
        with scope():
            loss = nn.functional.cross_entropy(model(torch.randn(16, 32)), torch.randint(4, (16,)))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return [getattr(weight, "full_tensor", weight.detach)() for weight in model.parameters()]


def main():
    distributed.init_process_group("gloo")
    for name, wrap in [("DDP", nn.parallel.DistributedDataParallel), ("FSDP2", sharded)]:
        pairs = zip(train(wrap, arena), train(wrap, contextlib.nullcontext), strict=True)
        if not all(torch.equal(*pair) for pair in pairs):
            raise SystemExit(f"{name} ended with other weights in arenas")
        print(f"rank {distributed.get_rank()}: {name} ends with the same weights as without arenas")
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
