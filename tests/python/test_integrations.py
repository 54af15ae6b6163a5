"""The callbacks and the cell magic."""

import pytest
import torch
from torch import nn
from torch.utils import data

from support import isolated, mebibytes, program, same_bits, succeeds, tiny_llama
from torcharena import arena, is_released, stats

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:lightning", "ignore::UserWarning:torch"
)


def fit_with_lightning(*callbacks):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.pooled = nn.Linear(4, 1), []

        def forward(self, batch):
            before = stats().live_bytes
            output = self.layer(batch)
            self.pooled.append(stats().live_bytes > before)
            return output

        def training_step(self, batch):
            self.log("loss", loss := self(batch).square().mean(), on_epoch=True)
            return loss

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    torch.manual_seed(0)
    model, batches = Model(), data.DataLoader(torch.randn(16, 4), 4)
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", callbacks=list(callbacks), **quiet)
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
    callback = __import__(f"torcharena.{library}", fromlist=["ArenaCallback"]).ArenaCallback

    def fit(*callbacks):
        if library == "lightning":
            return fit_with_lightning(*callbacks)
        return fit_with_transformers(tmp_path, *callbacks)

    expected, pooled = fit()
    assert not any(pooled)
    with arena():
        assert same_bits(fit()[0], expected)
    for options in ({}, {"free_graphs": True}):
        results, pooled = fit(callback(**options))
        assert same_bits(results, expected) and all(pooled)

    strict = callback(limit=8)
    with pytest.raises(torch.OutOfMemoryError):
        fit(strict)
    assert mebibytes(1).numel(), "the failed step's limit is still in force"
    with pytest.raises(ValueError, match="limit"):
        callback(limit="lots")


@isolated
def test_the_cell_magic():
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.run_cell(
        "%load_ext torcharena\nimport torch; from torcharena import keep; total = 0"
    ).raise_error()
    cell = "%%arena\nx = torch.ones(2)\nkept = keep(x * 2)\ntotal += x\nshown = x * 3\nshown"
    assert shell.run_cell(cell).result.tolist() == [3, 3]
    names = shell.user_ns
    assert is_released(names["x"]) and names["kept"].sum() == 4 and names["total"].sum() == 2
    assert "x = torch.ones(2)" in str(shell.run_cell("x + 1").error_in_exec)
    failed = shell.run_cell('%%arena "cell", limit="1KiB"\ntorch.ones(999)')
    assert isinstance(failed.error_in_exec, torch.OutOfMemoryError)
    assert not [name for name in names if "torcharena" in name]


def test_the_extras_are_imported_only_when_used():
    extras = {"lightning", "transformers", "IPython", "torch._dynamo"}
    source = f"import sys, torcharena; print(*{extras} & set(sys.modules))"
    assert succeeds(program(source)) == "\n"
