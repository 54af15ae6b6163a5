"""The trainers' callbacks."""

import csv
import importlib
import pickle

import pytest
import torch
from torch import nn
from torch.utils import data

from support import MIB, mebibytes, program, same_bits, succeeds, tiny_llama
from torcharena import ArenaError, ArenaWarning, arena, is_released, stats

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:lightning", "ignore::UserWarning:torch"
)


def lightning_trainer(*callbacks, **options):
    import lightning

    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    return lightning.Trainer(accelerator="cpu", callbacks=list(callbacks), **quiet | options)


def fit_with_lightning(*callbacks, stored=None, **options):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.pooled = nn.Linear(4, 1), []

        def forward(self, batch):
            before = stats().live_bytes
            output = self.layer(batch)
            self.pooled.append(stats().live_bytes > before)
            if stored is not None:
                stored.append(output * 2)
            return output

        def training_step(self, batch):
            self.log("loss", loss := self(batch).square().mean(), on_epoch=True, on_step=True)
            return loss

        validation_step = training_step

        def on_train_batch_end(self, outputs, *args):
            assert outputs["loss"] == self.trainer.callback_metrics["loss_step"]

        def on_validation_batch_end(self, outputs, *args):
            assert outputs >= 0

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    torch.manual_seed(0)
    model, batches = Model(), data.DataLoader(torch.randn(16, 4), 4)
    trainer = lightning_trainer(*callbacks, max_epochs=2, **options)
    trainer.fit(model, batches, batches)
    return [*model.parameters(), *trainer.predict(model, batches)], model.pooled


def fit_with_transformers(folder, *callbacks):
    import transformers

    model, pooled = tiny_llama().train(), []
    model.lm_head.register_forward_pre_hook(lambda *_: pooled.append(stats().live_bytes > before))
    samples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (16, 8))]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        gradient_accumulation_steps=2,
        use_cpu=True,
        save_steps=2,
        logging_steps=1,
        report_to=[],
        disable_tqdm=True,
    )
    trainer, before = (
        transformers.Trainer(model, arguments, train_dataset=samples, callbacks=list(callbacks)),
        stats().live_bytes,
    )
    trainer.train()
    return list(model.parameters()), pooled


@pytest.mark.parametrize("library", ["lightning", "transformers"])
def test_a_trainer_gives_the_same_bits_in_an_arena_and_with_the_callback(library, tmp_path):
    callback = importlib.import_module(f"torcharena.{library}").ArenaCallback

    def fit(*callbacks):
        if library == "lightning":
            return fit_with_lightning(*callbacks)
        return fit_with_transformers(tmp_path, *callbacks)

    expected, pooled = fit()
    assert not any(pooled)
    with arena():
        assert same_bits(fit()[0], expected)
    for options in ({}, {"free_graphs": True}, {"release": "all"}):
        results, pooled = fit(callback(**options))
        assert same_bits(results, expected) and all(pooled)

    with pytest.raises(torch.OutOfMemoryError):
        fit(callback(limit=8))
    assert mebibytes(1).numel(), "the failed step's limit is still in force"
    with pytest.raises(ValueError, match="limit"):
        callback(limit="lots")
    with pytest.raises(TypeError, match="log_peak"):
        callback(log_peak="yes")
    with pytest.raises(TypeError, match=r"arena\(profile=True\)"):
        callback(profile=True)
    pickle.dumps(callback(limit="1GiB", spill=tmp_path))  # as for a spawned process


def test_lightning_releases_what_a_step_stored_and_logs_each_peak(tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import CSVLogger

    from torcharena.lightning import ArenaCallback

    stored, logger = [], CSVLogger(tmp_path)
    callbacks = ArenaCallback(release="all", log_peak=True), ModelCheckpoint(monitor="loss_epoch")
    shown = {"enable_progress_bar": True, "enable_checkpointing": True, "log_every_n_steps": 1}
    fit_with_lightning(*callbacks, stored=stored, logger=logger, **shown)
    assert stored and all(map(is_released, stored))
    logger.save()
    with open(logger.experiment.metrics_file_path) as file:
        rows = list(csv.DictReader(file))
    for stage, count in {"train": 8, "validate": 8, "predict": 4}.items():
        assert sum(int(row[f"{stage}_peak_bytes_cpu"] or 0) > 0 for row in rows) == count
    with pytest.warns(ArenaWarning, match="no logger"):
        fit_with_lightning(ArenaCallback(log_peak=True))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("is_scripted", [False, True])
def test_lightnings_batch_size_finder_recognises_a_refusal(tmp_path, is_scripted):
    import lightning
    from lightning.pytorch.tuner import Tuner

    from torcharena.lightning import ArenaCallback

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.batch_size = nn.Linear(4, 4096), 2
            if is_scripted:
                self.layer = torch.jit.script(self.layer)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def train_dataloader(self):
            return data.DataLoader(torch.ones(4096, 4), self.batch_size)

    if is_scripted and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    trainer = lightning_trainer(ArenaCallback(limit="3MiB"), default_root_dir=tmp_path)
    found = Tuner(trainer).scale_batch_size(Model(), init_val=32, steps_per_trial=1)
    assert 64 <= found < 192  # a row of the output takes 16 KiB
    trainer = lightning_trainer(ArenaCallback(limit="16KiB"), default_root_dir=tmp_path)
    with pytest.raises(RuntimeError, match="out of memory"):
        Tuner(trainer).lr_find(Model(), num_training=2, update_attr=False)


class Wasteful(nn.Module):
    """It takes 1 MiB for each sample in training, and 2 MiB in evaluation."""

    def __init__(self):
        super().__init__()
        # A list in a module's attribute would be training state.
        self.layer, self.store = nn.Linear(4, 1), [].append

    @property
    def stored(self):
        return self.store.__self__

    def forward(self, x, labels):
        mebibytes(len(x) * (1 if self.training else 2))
        self.store(x * 2)
        logits = self.layer(x)[:, 0]
        return {"loss": (logits - labels).square().mean(), "logits": logits}


def quiet_arguments(folder, **options):
    import transformers

    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "max_steps": 2}
    return transformers.TrainingArguments(folder, **quiet | sizes | options)


def wasteful_trainer(folder, *callbacks, kind=None, **options):
    import transformers

    torch.manual_seed(0)
    arguments = quiet_arguments(folder, **options)
    samples = [{"x": x, "labels": 1.0} for x in torch.randn(8, 4)]
    return (kind or transformers.Trainer)(
        Wasteful(),
        arguments,
        train_dataset=samples,
        eval_dataset=samples,
        callbacks=list(callbacks),
    )


def test_transformers_evaluation_is_covered_unless_that_is_declined(tmp_path):
    from torcharena.transformers import ArenaCallback

    during = {"eval_strategy": "steps", "eval_steps": 1}
    wasteful_trainer(tmp_path, ArenaCallback(limit="6MiB", evaluation=False), **during).train()
    trainer = wasteful_trainer(tmp_path, **during)
    trainer.add_callback(ArenaCallback(limit="6MiB"))
    for run in (trainer.evaluate, lambda: trainer.predict(trainer.eval_dataset), trainer.train):
        with pytest.raises(torch.OutOfMemoryError):
            run()
        assert mebibytes(8).numel() and "prediction_step" not in vars(trainer)


def test_transformers_releases_what_a_step_stored_and_logs_each_peak(tmp_path):
    from transformers import TrainerCallback

    from torcharena.transformers import ArenaCallback

    class Logger(TrainerCallback):
        def on_log(self, *args, logs, **kwargs):
            logged.extend((key, logs[key] // MIB) for key in logs if "peak" in key)

    def run(*callbacks):
        trainer = wasteful_trainer(tmp_path, *callbacks, logging_steps=1, eval_strategy="steps")
        trainer.train()
        return trainer.predict(trainer.eval_dataset), trainer.model.stored

    logged = []
    result, stored = run(Logger(), ArenaCallback(release="all", evaluation=True, log_peak=True))
    assert stored and all(map(is_released, stored))
    assert result.predictions.tolist() == run()[0].predictions.tolist()
    assert logged == [("peak_bytes_cpu", 4), ("eval_peak_bytes_cpu", 8)] * 2
    assert result.metrics["eval_peak_bytes_cpu"] // MIB == 8


def test_an_evaluation_that_cannot_be_covered_says_so(tmp_path):
    import transformers

    from torcharena.transformers import ArenaCallback

    class Custom(transformers.Trainer):
        def evaluate(self):
            self.callback_handler.on_prediction_step(self.args, self.state, self.control)

    wasteful_trainer(tmp_path, ArenaCallback(), kind=Custom).evaluate()
    with pytest.raises(ArenaError, match="evaluation=False"):
        wasteful_trainer(tmp_path, ArenaCallback(limit="1GiB"), kind=Custom).evaluate()


def test_a_failed_runs_arena_never_comes_back_and_a_retry_finds_a_size(tmp_path):
    from torcharena.transformers import ArenaCallback

    failed = wasteful_trainer(tmp_path, ArenaCallback(limit="1MiB"))
    with pytest.raises(torch.OutOfMemoryError):
        failed.train()
    wasteful_trainer(tmp_path).train()
    retrying = wasteful_trainer(tmp_path, ArenaCallback(limit="2.5MiB"), auto_find_batch_size=True)
    retrying.train()
    assert len(retrying.model.stored[-1]) == 2


@pytest.mark.parametrize("library", ["lightning", "transformers"])
def test_spill_makes_a_trainers_step_fit(library, tmp_path):
    import lightning
    import transformers

    class Deep(lightning.LightningModule):
        """Autograd saves 16 MiB."""

        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(1))

        def forward(self, x):
            hidden = self.weight * x.mean() * torch.linspace(0, 1, MIB // 4)
            for _ in range(15):
                hidden = hidden.sin()
            return {"loss": hidden.mean()}

        def training_step(self, batch):
            return self(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(**options):
        callback = importlib.import_module(f"torcharena.{library}").ArenaCallback(**options)
        model, samples = Deep(), [{"x": torch.ones(1)}] * 16
        if library == "lightning":
            lightning_trainer(callback, max_steps=2).fit(model, data.DataLoader(samples, 8))
        else:
            arguments = quiet_arguments(tmp_path)
            transformers.Trainer(
                model, arguments, train_dataset=samples, callbacks=[callback]
            ).train()
        return model.weight.item()

    with pytest.raises(torch.OutOfMemoryError):
        fit(limit="8MiB")
    assert fit(limit="8MiB", spill=True) == fit() != 1


def test_the_extras_are_imported_only_when_used():
    extras = {"lightning", "transformers", "IPython", "torch._dynamo"}
    source = f"import sys, torcharena; print(*{extras} & set(sys.modules))"
    assert succeeds(program(source)) == "\n"
