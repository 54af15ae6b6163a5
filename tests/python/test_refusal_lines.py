"""An out-of-memory error lists the lines that hold the most."""

import pytest
import torch
from profiles import Net

from support import place
from torcharena import arena, unscoped


def test_a_refusal_lists_gradients_saved_tensors_and_what_unwinding_has_freed():
    def step():
        loss = model(torch.ones(256, 1024)).sum()
        loss.backward()

    model = Net()
    with pytest.raises(torch.OutOfMemoryError) as caught, arena(limit="9MiB"):
        step()
    gradients, forward, *_ = str(caught.value).split("\n  ")[1:]
    assert gradients.startswith("5.0 MiB in 2 tensors")
    assert gradients.endswith(f"{place(step, 'backward')} (gradients)")
    assert forward.startswith("1.0 MiB") and forward.endswith(place(step, "loss = "))
    assert not hasattr(caught.value, "__notes__")


def test_a_refusal_lists_many_small_tensors_too():
    def fill():
        return [torch.ones(10) for _ in range(10_000)]

    with pytest.raises(torch.OutOfMemoryError) as caught, arena(limit=40_000):
        fill()
    assert "in 1000 tensors from " in str(caught.value) and place(fill, "ones") in str(caught.value)


@pytest.mark.parametrize("options", [{}, {"limit": "1TiB"}, {"profile": True}])
def test_torchs_own_error_gets_the_lines_once_as_a_note(options):
    def step():
        model(batch).sum().backward()
        loss = model(batch).sum()
        with arena(), unscoped():
            torch.empty(1 << 50)

    model, batch = Net(), torch.ones(256, 1024)
    with pytest.raises(RuntimeError, match="allocate") as caught, arena("step", **options):
        step()
    [note] = caught.value.__notes__
    heading, gradients, *saved = note.split("\n  ")
    assert heading.startswith('The arena "step"') and "holds 10.0 MiB on cpu" in heading
    assert gradients.startswith("8.0 MiB in 2 tensors") and gradients.endswith("(gradients)")
    assert sum(float(row.split()[0]) for row in saved if " MiB in " in row) == 2
    assert any(row.endswith(place(step, "loss = ")) for row in saved)
