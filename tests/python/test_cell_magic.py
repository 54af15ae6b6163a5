"""`%%arena` runs a cell as IPython would. A plain cell is the oracle."""

import asyncio
import gc

import pytest
import torch

from support import MIB, isolated
from torcharena import is_released, stats

pytest.importorskip("IPython")

CELLS = [
    "await asyncio.sleep(0, 5)",
    "x = await asyncio.sleep(0, torch.ones(2))\nx + 1",
    "torch.ones(2);",
    "torch.ones(2);  # quiet",
    "1\n2",
    "x = 3",
    "from __future__ import annotations\ndef f(x: Missing): pass\nf.__annotations__",
    "from math import *\npi",
    "%time y = torch.ones(2)\ny.sum()",
    "words = !echo hi\nwords",
    "%%time\n4",
    "'''a\n b'''",
    "    indented = 1\n    indented",
    "n = 1\nglobal n\nn: int = 2\nn",
    "# nothing",
    "1 / 0",
    "return",
]


def new_shell():
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.showtraceback = shell.showsyntaxerror = lambda *args, **kwargs: None
    setup = "%load_ext torcharena\n%reload_ext torcharena\nimport asyncio, torch, torcharena"
    shell.run_cell(setup).raise_error()
    return shell


@isolated
def test_a_cell_shows_and_raises_what_a_plain_one_does():
    def outcome(cell):
        shown.clear()
        result = shell.run_cell(cell, store_history=True)
        return list(shown), type(result.error_in_exec or result.error_before_exec)

    shell, shown = new_shell(), []
    shell.displayhook.write_format_data = lambda data, _: shown.append(data["text/plain"])
    for mode in ("last_expr", "all", "last", "none", "last_expr_or_assign"):
        shell.ast_node_interactivity = mode
        for cell in CELLS if mode == "last_expr" else CELLS[:6]:
            assert outcome(f"%%arena\n{cell}") == outcome(cell), (mode, cell)

    async def as_jupyter(cell):
        return await shell.run_cell_async(cell, transformed_cell=shell.transform_cell(cell))

    waits = "%%arena limit='1KiB'\nawait asyncio.sleep(0)\ntorch.ones(999)"
    assert isinstance(asyncio.run(as_jupyter(waits)).error_in_exec, torch.OutOfMemoryError)
    assert outcome("%%arena limit=\n1") == ([], SyntaxError)
    assert outcome("%%arena limits=1\n1") == ([], TypeError)
    assert outcome("%%arena\n1") == (["1"], type(None))
    assert outcome("%%arena\n\nimport sys\nsys._getframe().f_lineno") == (["4"], type(None))
    assert shell.run_cell_magic("arena", "", "torch.ones(1) * 2") == 2
    assert shell.run_cell_magic("arena", "", "1;") is None


@isolated
def test_it_releases_locals_and_what_it_shows_pins_no_graph():
    shell = new_shell()
    names = shell.user_ns
    shell.run_cell("from torcharena import keep; total = 0").raise_error()
    cell = "%%arena\nx = torch.ones(2)\nkept = keep(x * 2)\ntotal += x\nshown = x * 3\nshown"
    assert shell.run_cell(cell).result.tolist() == names["shown"].tolist() == [3, 3]
    assert is_released(names["x"]) and names["kept"].sum() == 4 and names["total"].sum() == 2
    assert "x = torch.ones(2)" in str(shell.run_cell("x + 1").error_in_exec)
    shell.run_cell("%%arena\ny = torch.ones(2)\nawait asyncio.sleep(0)").raise_error()
    assert is_released(names["y"])
    assert [name for name in names if "torcharena" in name] == ["torcharena"]

    setup = "import dataclasses\nw = torch.ones(1 << 18, requires_grad=True)\n"
    shell.run_cell(setup + "Box = dataclasses.make_dataclass('Box', ['it'], frozen=True)")
    before = stats().live_bytes
    gc.disable()  # a graph must not wait for the collector
    for shape in ("{}", "[{}, 1]", "dict(a=({},))", "Box({})", "{}.max(0)"):
        for arguments in ("", "release='all'"):
            cell = f"%%arena {arguments}\nhidden = w.exp()\n{shape.format('hidden.mean()')}"
            assert "tensor(2.718" in repr(shell.run_cell(cell, store_history=True).result)
    assert stats().live_bytes - before < 2 * MIB
    shell.run_cell("%%arena\nloss = w.exp().sum()\nloss").raise_error()
    shell.run_cell("loss.backward()").raise_error()


@isolated
def test_a_profiled_cell_shows_its_report_and_its_value():
    shell, shown = new_shell(), []
    shell.display_pub.publish = lambda data, **_: shown.append(data)
    result = shell.run_cell("%%arena profile=True\nx = torch.ones(1 << 20)\nlen(x)")
    assert result.result == 1 << 20 and is_released(shell.user_ns["x"])
    assert all("4.0 MiB" in shown[0][it] for it in ("text/plain", "text/html"))
