"""One job of `paging.py`, in plain PyTorch. It takes a step for each line on stdin."""

import sys
import tempfile
from pathlib import Path

import timm
import torch
from accelerate import disk_offload
from transformers import BertConfig, BertForSequenceClassification, GPT2Config, GPT2LMHeadModel


def resnet50():
    model, images = timm.create_model("resnet50"), torch.randn(16, 3, 224, 224)
    return model, lambda: model(images).square().mean()


def bert():
    model, ids = BertForSequenceClassification(BertConfig()), torch.randint(30000, (16, 128))
    return model, lambda: model(ids, labels=ids[:, 0] % 2).loss


def gpt2():
    model, ids = GPT2LMHeadModel(GPT2Config(use_cache=False)), torch.randint(50000, (2, 256))
    return model, lambda: model(ids, labels=ids).loss


def prefill():
    config = GPT2Config(n_layer=24, n_embd=1024, n_head=16, use_cache=False)
    model, ids = GPT2LMHeadModel(config).eval(), torch.randint(50000, (1, 512))
    return model, torch.no_grad()(lambda: model(ids, logits_to_keep=1).logits.square().mean())


def main(job, remedy, folder):
    torch.optim.AdamW([torch.zeros(1)])  # it imports more
    print(int(Path("/proc/self/statm").read_text().split()[1]) * 4096, flush=True)
    torch.set_num_threads(2)
    torch.manual_seed(0)
    model, forward = globals()[job]()
    if remedy == "checkpointing":
        model.gradient_checkpointing_enable()
    if remedy == "disk_offload":
        disk_offload(model, folder, execution_device=torch.device("cpu"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    print(flush=True)
    for _ in sys.stdin:
        loss = forward()
        if loss.requires_grad:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        print(loss.item().hex(), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        main(*sys.argv[1:], scratch)
