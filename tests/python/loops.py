"""Runs a loop under the leak watch, or under `torcharena run`."""

import gc
import itertools
import json
import tempfile
import textwrap
import types
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

from support import MIB, python
from torcharena import LeakWarning, arena, stats

# The watch looks at no smaller growth, so a loop that stays below this cannot test it.
THRESHOLD = 32 * MIB

_WATCHED_LOOP = """
for state.number, state.batch in zip(range(passes), batches):
    with arena(**options) as block:
        step(state)
    levels.append(stats(state.device).live_bytes)
assert block.stats.born, "the arenas saw nothing"
"""
_files = (f"<loop {number}>" for number in itertools.count())


class State(types.SimpleNamespace):
    """What the steps of one loop share. `cure` says which remedy a leaking step applies."""

    def __init__(self, device="cpu", cure=None):
        super().__init__(device=device, cure=cure, items=[], total=0)

    def block(self, mebibytes=4):
        return torch.empty(mebibytes * MIB // 4, device=self.device)

    def loss(self):
        """A number whose graph has saved a block."""
        weight = vars(self).setdefault("weight", torch.ones((), device=self.device))
        return (weight.requires_grad_() * self.block()).sum()


class Watched(NamedTuple):
    reports: list
    # The bytes that arenas have made and that are alive, after each pass.
    levels: list


def watch(step, passes=20, state=None, batches=None, **options):
    """The watch warns once for a line, so each loop is in a file of its own."""
    state, levels = state or State(), []
    names = {"arena": arena, "stats": stats, "step": step, "state": state, "levels": levels}
    names |= {"passes": passes, "options": options, "batches": batches or itertools.count()}
    # What earlier loops left would otherwise go in the middle of this one.
    if stats(state.device).live_bytes > MIB and gc.isenabled():
        gc.collect()
    before = stats(state.device).live_bytes
    with warnings.catch_warnings(record=True, action="always", category=LeakWarning) as caught:
        exec(compile(_WATCHED_LOOP, next(_files), "exec"), names)
    reports = [it.message.report for it in caught if it.category is LeakWarning]
    return Watched(reports, [level - before for level in levels])


class Ran(NamedTuple):
    code: int
    document: dict
    output: str

    def of_kind(self, kind):
        return [group for group in self.document["groups"] if group["kind"] == kind]


def size(group):
    return group["direct_bytes"] + group["pinned_bytes"]


def run(source, *flags):
    """`torcharena run --fail-on-leak`, for a program that may import the tests' own modules."""
    with tempfile.TemporaryDirectory() as folder:
        script, report = Path(folder, "job.py"), Path(folder, "report.json")
        script.write_text(textwrap.dedent(source))
        command = ["-m", "torcharena", "run", "--fail-on-leak", "--json", report, *flags, script]
        result = python(*command, PYTHONPATH=str(Path(__file__).parent))
        assert report.exists(), result.stderr
        return Ran(result.returncode, json.loads(report.read_text()), result.stdout)


def run_steps(step, passes=20, device="cpu", cure=None):
    """With no arena, and the state in a variable of `main()`."""
    return run(f"""
        from loops import State
        from {step.__module__} import {step.__name__} as step

        def main():
            state = State({device!r}, {cure!r})
            for state.number in range({passes}):
                step(state)

        main()
    """)
