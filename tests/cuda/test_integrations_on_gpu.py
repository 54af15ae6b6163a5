"""The trainers' callbacks and pytest's markers count and limit each device."""

import pytest
import torch
from torch import nn
from torch.utils import data

from gpu import card_with_room, on_gpu
from marked_suites import run_and_check_verdicts
from support import MIB
from torcharena import is_released

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:lightning", "ignore::UserWarning:torch"
)


def fit_with_lightning(folder, stored, **options):
    lightning = pytest.importorskip("lightning")
    from torcharena.lightning import ArenaCallback

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4))

        def training_step(self, batch):
            stored.append(on_gpu(8))
            return (self.weight * batch).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    logger, logged = lightning.pytorch.loggers.CSVLogger(folder), {}
    logger.log_metrics = lambda metrics, step: logged.update(metrics)
    quiet = dict.fromkeys(
        ["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    callbacks = [ArenaCallback(log_peak=True, **options)]
    trainer = lightning.Trainer(
        accelerator="cuda", devices=1, max_steps=3, logger=logger, callbacks=callbacks, **quiet
    )
    trainer.fit(Model(), data.DataLoader(torch.ones(8, 4), 2))
    return logged["train_peak_bytes_cuda0"]


def fit_with_transformers(folder, stored, **options):
    transformers = pytest.importorskip("transformers")
    from torcharena.transformers import ArenaCallback

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4))

        def forward(self, x):
            stored.append(on_gpu(8))
            return {"loss": (self.weight * x).sum()}

    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(folder, max_steps=3, logging_steps=1, **quiet)
    arguments._n_gpu = 1  # or it would use DataParallel
    samples, callbacks = [{"x": torch.ones(4)}] * 32, [ArenaCallback(log_peak=True, **options)]
    trainer = transformers.Trainer(Model(), arguments, train_dataset=samples, callbacks=callbacks)
    trainer.train()
    return trainer.state.log_history[2]["peak_bytes_cuda0"]


@pytest.mark.parametrize("fit", [fit_with_lightning, fit_with_transformers])
def test_a_callback_limits_releases_and_logs_by_device(fit, tmp_path):
    stored = []
    assert fit(tmp_path, stored, limit={"cuda": "9MiB"}, release="all") // MIB == 8
    assert len(stored) == 3 and all(map(is_released, stored))
    with pytest.raises(torch.OutOfMemoryError, match="cuda:0"):
        fit(tmp_path, [], limit={"cpu": "1GiB", "cuda": "7MiB"})
    with pytest.raises(torch.OutOfMemoryError, match="cuda:0"):
        fit(tmp_path, [], limit="7MiB")


def test_lightnings_batch_size_finder_spills_with_no_limit(tmp_path):
    lightning = pytest.importorskip("lightning")
    from torcharena.lightning import ArenaCallback

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers, self.batch_size = nn.Sequential(*(nn.PReLU() for _ in range(32))), 1

        def training_step(self, batch):
            return self.layers(batch.repeat(1, MIB // 4)).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def train_dataloader(self):
            return data.DataLoader(torch.ones(64, 1), self.batch_size)

    def found(**options):
        quiet = {"logger": False, "enable_progress_bar": False, "default_root_dir": tmp_path}
        callbacks = [ArenaCallback(**options)]
        trainer = lightning.Trainer(accelerator="cuda", devices=1, callbacks=callbacks, **quiet)
        with card_with_room(100):
            tuner = lightning.pytorch.tuner.Tuner(trainer)
            return tuner.scale_batch_size(Model(), steps_per_trial=1, max_trials=3)

    assert found() <= 2 < found(spill=True)


SUITE = """
    import asyncio, pytest, torch

    cache = []
    limit = pytest.mark.memory_limit({"cuda": "1MiB"})
    def make(size=512): return torch.empty(size, dtype=torch.uint8, device="cuda")

    @limit
    def test_fits(): make(1 << 20), torch.empty(1 << 22)
    @limit
    def test_fails_by_size(): make(2 << 20)
    @limit
    def test_fails_by_a_threads_size(): asyncio.run(asyncio.to_thread(make, 2 << 20))
    @limit
    def test_fails_in_backward():
        weight = torch.empty(1, device="cuda", requires_grad=True)
        weight.register_hook(lambda _: make(2 << 20) is None or None)
        weight.sum().backward()
    @pytest.mark.memory_limit("1MiB")
    def test_fails_by_a_plain_size(): make(2 << 20)

    def test_fails_by_a_leak(): cache.append(make())
    def test_fails_by_a_threads_leak(): cache.append(asyncio.run(asyncio.to_thread(make)))
    def test_training_with_workspaces():
        torch.nn.Linear(8, 8).cuda()(torch.ones(8, 8, device="cuda")).sum().backward()
    class TestHeldByPytest:
        def test_attribute(self): self.x = make()
"""


def test_the_markers_give_each_test_the_verdict_in_its_name(pytester):
    errors = run_and_check_verdicts(pytester, SUITE, count=9)
    assert errors == ["LeakError"] * 2 + ["OutOfMemoryError"] * 4
