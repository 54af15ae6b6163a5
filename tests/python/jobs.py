"""Ordinary programs with more tensors than room. `python jobs.py NAME FOLDER` prints results.

With `ROOM` in the environment, a job sets its own memory limit to that much above its imports.
"""

import ctypes
import faulthandler
import hashlib
import io
import mmap
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

WIDTH = 1024


def begin():
    """Call it after the imports."""
    torch.manual_seed(0)
    torch.optim.AdamW([torch.zeros(1)])
    imports = int(Path("/proc/self/statm").read_text().split()[1]) * 4096
    print(f"imports {imports}", file=sys.stderr, flush=True)
    if room := os.environ.get("ROOM"):
        import torcharena

        torcharena.set_memory_limit(imports + int(room))


def show(tensors):
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().numpy())
    print(digest.hexdigest(), flush=True)


def mlp(layers):
    """Each layer has 4 MiB of weights."""
    return nn.Sequential(
        *[it for _ in range(layers) for it in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    )


def train(model, optimizer, batches):
    for batch in batches:
        model(batch).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()


def ten_times(folder):
    begin()
    model = mlp(60)
    train(model, torch.optim.AdamW(model.parameters()), torch.randn(3, 8, WIDTH))
    show(model.parameters())


def optimizers(folder):
    faulthandler.enable()
    begin()
    model = mlp(24)
    model[4].weight = model[8].weight
    for options in {"foreach": True}, {"fused": True}:
        train(model, torch.optim.AdamW(model.parameters(), **options), torch.randn(3, 8, WIDTH))
        show(model.parameters())


def checkpoints(folder):
    begin()
    model, path = mlp(48), folder / "weights.pt"
    torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path))
    show(model.parameters())
    model.load_state_dict(torch.load(path, mmap=True), assign=True)
    train(model, torch.optim.SGD(model.parameters(), lr=0.1), torch.randn(2, 8, WIDTH))
    show(model.parameters())
    del model
    show(torch.load(path, mmap=True).values())


def older_tensors(folder):
    """The limit comes after the model, and is then lifted and set again."""
    room = os.environ.pop("ROOM", None)
    begin()
    imports = int(Path("/proc/self/statm").read_text().split()[1]) * 4096
    model = mlp(40)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for limit in (imports + int(room), None, imports + int(room)) if room else [0] * 3:
        if room:
            import torcharena

            assert torcharena.set_memory_limit(limit) == limit
        train(model, optimizer, torch.randn(1, 8, WIDTH))
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * 4096
        assert not limit or resident <= limit
    show(model.parameters())


def arrays_beside_tensors(folder):
    begin()
    tensors = [torch.randn(WIDTH, WIDTH) for _ in range(48)]
    for _ in range(3):
        array = np.ones(8 << 20)
        for tensor in tensors:
            tensor.numpy()[:] += array[0]
        np.save(folder / "array.npy", tensors[0].numpy())
        del array
    show([*tensors, torch.from_numpy(np.load(folder / "array.npy"))])


def mapped_data(folder):
    """A data set that is written and then read through mappings, as by NumPy and by Arrow."""
    begin()
    path, shape = folder / "data", (96, WIDTH, WIDTH)
    written = np.memmap(path, np.float32, "w+", shape=shape)
    for index, rows in enumerate(written):
        rows[:] = torch.full(rows.shape, index / 96).numpy()
    with path.open("rb") as file:
        private = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
    # Its page differs from the file's, and must stay although it is no longer writable.
    edited = np.memmap(path, np.float32, "c", shape=(2, WIDTH, WIDTH))
    edited += 7
    protect = ctypes.CDLL(None).mprotect
    assert protect(edited.ctypes._as_parameter_, edited.nbytes, mmap.PROT_READ) == 0
    model = mlp(4)
    for data in written, np.frombuffer(private, np.float32).reshape(shape), edited:
        with torch.no_grad():
            show(model(torch.tensor(rows.mean(0))) for rows in data)


def small_tensors_then_arrays(folder):
    """The tensors are too small to move, so their idle pages have to go."""
    begin()
    for _ in range(2):
        tensors = [torch.full([2048], float(index)) for index in range(10_000)]
        show(tensors[::100])
        del tensors
        arrays = [np.ones(1 << 14) for _ in range(640)]
        show([torch.from_numpy(arrays[-1])])
        del arrays


def serving(folder):
    begin()
    model, requests = mlp(48), torch.randn(12, 4, WIDTH)
    with ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=[1]) as pool:
        show(pool.map(torch.inference_mode()(model), requests))


class Rows(Dataset):
    def __init__(self):
        self.rows = torch.randn(16, 64, WIDTH)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index].mean(0)


def workers(folder):
    begin()
    model = mlp(24)
    optimizer, loader = torch.optim.AdamW(model.parameters()), DataLoader(Rows(), 8, num_workers=2)
    for _ in range(3):
        train(model, optimizer, loader)
    show(model.parameters())


def ranks(folder):
    """For torchrun."""
    torch.distributed.init_process_group("gloo")
    begin()
    model = nn.parallel.DistributedDataParallel(mlp(24), bucket_cap_mb=8)
    torch.manual_seed(torch.distributed.get_rank())
    train(model, torch.optim.AdamW(model.parameters()), torch.randn(3, 8, WIDTH))
    if torch.distributed.get_rank() == 0:
        show(model.parameters())
    torch.distributed.destroy_process_group()


def transformers(folder):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    begin()
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
    LlamaForCausalLM(LlamaConfig(vocab_size=512, num_hidden_layers=8, **sizes)).save_pretrained(
        folder
    )
    model, ids = LlamaForCausalLM.from_pretrained(folder), torch.randint(512, (4, 16))
    show([model.generate(ids[:1], max_new_tokens=4, do_sample=False)])
    options = TrainingArguments(
        folder / "run", per_device_train_batch_size=2, max_steps=2, use_cpu=True
    )
    stdout, sys.stdout = sys.stdout, io.StringIO()  # it prints its speed
    Trainer(model, options, train_dataset=[{"input_ids": it, "labels": it} for it in ids]).train()
    sys.stdout = stdout
    show(model.parameters())


def lightning(folder):
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def training_step(self, batch):
            return self.model(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    begin()
    module = Module()
    module.model = mlp(16)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(max_epochs=1, default_root_dir=folder, gradient_clip_val=0.5, **quiet)
    trainer.fit(module, DataLoader(torch.randn(24, WIDTH), 8))
    show(module.parameters())


def inductor(folder):
    torch.compile(torch.sin)(torch.ones(9))  # the compiler is among the imports
    begin()
    model = mlp(12)
    train(torch.compile(model), torch.optim.AdamW(model.parameters()), torch.randn(3, WIDTH, WIDTH))
    show(model.parameters())


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
