"""`spill=True` moves the CPU's tensors once the process reaches the figure for "auto"."""

import json
import subprocess
from pathlib import Path

import pytest
from spilling import chain, has_no_file, train

from support import MIB, python, same_bits, succeeds
from torcharena import arena, keep

# Autograd saves 512 MiB, and the arrays take 96 MiB more once the tensors have filled the room.
PROGRAM = """
import json, os, sys, time, numpy, torch, torcharena
from pathlib import Path

model = torch.nn.Sequential(*[torch.nn.Tanh() for _ in range(128)])
batch = torch.randn(1 << 20, requires_grad=True)
model[:2](batch).sum().backward()
resident = int(Path("/proc/self/statm").read_text().split()[1]) << 12
figure = resident + (256 << 20)
available = figure * 10 // 9 - resident
Path(os.environ["MADE_UP_MEMINFO"]).write_text(f"MemAvailable: {available >> 10} kB")
with torcharena.arena(limit=json.loads(sys.argv[1]), spill=True) as step:
    loss = model(batch).sum()
    arrays = []
    for _ in range(96):
        arrays.append(numpy.ones(1 << 17))
        time.sleep(0.01)
    found = torcharena.keep(torch.autograd.grad(loss, batch)[0])
peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10
is_same = torch.equal(found, torch.autograd.grad(model(batch).sum(), batch)[0])
print(json.dumps([peak - figure, step._spilled()["cpu"], is_same]))
"""


@pytest.mark.parametrize("limit", [None, "8GiB"])
def test_tensors_move_at_the_figure_for_auto_if_that_comes_first(limit, tmp_path):
    source, library = Path(__file__).with_name("meminfo.c"), tmp_path / "meminfo.so"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    (tmp_path / "meminfo").write_text(Path("/proc/meminfo").read_text())
    settings = {"LD_PRELOAD": str(library), "MADE_UP_MEMINFO": str(tmp_path / "meminfo")}
    excess, moved, is_same = json.loads(
        succeeds(python("-c", PROGRAM, json.dumps(limit), **settings))
    )
    # The figure leaves a tenth of the machine's memory, which is more than this.
    assert excess < 48 * MIB and 200 * MIB < moved < 600 * MIB and is_same


def test_a_step_that_fits_moves_nothing_and_makes_no_file(tmp_path):
    model, x = chain()
    with arena(spill=tmp_path) as block:
        found = keep(train(model, x))
    assert same_bits(found, train(model, x)) and not block._spilled() and has_no_file(tmp_path)
