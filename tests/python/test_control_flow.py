"""Random control flow around an arena, compared with the same program without one.

Shared names are assigned and read anywhere, so a false release shows as a `ReleasedError`. Plain
names are always assigned before they are read, so each must be released when its pass ends.
For a longer run, set `CONTROL_FLOW_SEEDS`.
"""

import contextlib
import itertools
import os
import random
import weakref

import pytest
import torch

from torcharena import arena

SEEDS = int(os.environ.get("CONTROL_FLOW_SEEDS", "100"))
SHARED = "abc"
PASSES = 6


def suite(header, lines):
    return [header, *(f"    {line}" for line in lines)]


class Writer:
    """Writes one program. `jumps` says whether `break` and `continue` are legal where it is."""

    def __init__(self, seed, scope):
        self.random, self.scope, self.numbers = random.Random(seed), scope, itertools.count()

    def pick(self, *choices):
        return self.random.choice(choices)

    def read(self, name):
        return self.pick(
            *[f"use({name})"] * 4,
            f"[use({name}) for _ in range(1)]",
            f"list(use({name}) for _ in range(1))",
        )

    def simple(self, jumps):
        name, other = self.pick(*SHARED), self.pick(*SHARED)
        return self.pick(
            *[f"{name} = new()", f"{name} = new_or_raise()", self.read(name)] * 3,
            f"{name} = new({other})",
            f"{name}, {other} = new(), new_or_raise()",
            f"coin() and use({name} := new())",
            f"[{name} for {name} in items()]",
            f"if coin(): del {name}",
            "if coin(): raise KeyError",
            f"if coin(): {self.pick('break', 'continue')}" if jumps else "pass",
            "use(helper())",
        )

    def plain(self, depth, jumps):
        name = f"p{next(self.numbers)}"
        store = [f"{name} = plain()"]
        assignment = self.pick(
            store,
            suite("with torch.no_grad():", store),
            suite("for _ in range(2):", store),
            suite("if coin():", store) + suite("else:", store),
            suite("try:", ["new_or_raise()", *store]) + suite("except KeyError:", store),
            suite("while True:", [*store, "if coin(): break"]),
        )
        return assignment + self.body(depth, jumps, True) + [self.read(name)]

    def compound(self, depth, jumps, inside):
        def clause(header, jumps=jumps):
            return suite(header, self.body(depth, jumps, inside))

        def maybe(header, jumps=jumps):
            return clause(header, jumps) if self.pick(True, False) else []

        name = self.pick(*SHARED)
        forms = [
            lambda: clause("if coin():") + maybe("else:"),
            lambda: clause(f"for {self.pick('_', name)} in items():", True) + maybe("else:"),
            lambda: clause("while coin():", True) + maybe("else:"),
            lambda: (
                suite("try:", suite("while True:", ["new_or_raise()"])) + clause("except KeyError:")
            ),
            lambda: clause("try:") + clause("except KeyError:") + maybe("else:"),
            lambda: clause("try:") + maybe("except KeyError:") + clause("finally:", False),
            lambda: clause("try:") + clause("except* KeyError:", False),
            lambda: clause(f"with {self.pick('suppress(KeyError)', 'quiet', 'torch.no_grad()')}:"),
            lambda: clause("with suppress(KeyError) if coin() else torch.no_grad():"),
            lambda: suite("match items():", clause(f"case [{name}]:") + maybe("case []:")),
        ]
        if self.scope == "coroutine":
            forms += [
                lambda: clause("async for _ in stream():", True) + maybe("else:"),
                lambda: clause("async with AsyncQuiet():"),
            ]
        return self.pick(*forms)()

    def body(self, depth, jumps, inside):
        lines = []
        for _ in range(self.random.randint(1, 3)):
            draw = self.random.random()
            if depth and draw < 0.45:
                lines += self.compound(depth - 1, jumps, inside)
            elif depth and inside and draw < 0.6:
                lines += self.plain(depth - 1, jumps)
            else:
                lines.append(self.simple(jumps))
        return lines

    def one_pass(self):
        name = self.pick(*SHARED)
        before = self.pick([], [], self.body(1, True, False))
        body = ["first = plain()", *self.body(self.pick(1, 2, 3), True, True)]
        block = suite(f"with {self.pick('arena()', 'wrapper()')}:", body)
        # After the block, only a value from an earlier pass may be used.
        after = self.pick([], [], [f"if is_old({name}): use({name})"])
        lines = ["begin_pass()", *before, *self.pick(block, suite("if coin():", block)), *after]
        return suite("try:", lines) + suite(
            "except (KeyError, NameError, ExceptionGroup):", ["log()"]
        )

    def cells(self):
        helper = f"helper = lambda: {self.pick('0', '0', *SHARED)}"
        loops = ["for _ in passes:", "while next(passes, 0):"]
        loops += [f"while next(passes, 0) and use({self.pick(*SHARED)}):"]
        loops += ["async for _ in stream(passes):"] * (self.scope == "coroutine")
        lines = ["a, b, c = new(), new(), new()", *suite(self.pick(*loops), self.one_pass())]
        return {
            "module": [[helper, *lines]],
            "notebook": [[helper], lines],
            "function": [[*suite("def run():", [helper, *lines]), "run()"]],
            "coroutine": [[*suite("async def run():", [helper, *lines]), "finish(run())"]],
        }[self.scope]


class AsyncQuiet:
    async def __aenter__(self):
        pass

    async def __aexit__(self, cls, error, traceback):
        return cls is KeyError


class AsyncItems:
    def __init__(self, items):
        self.items = iter(items)

    def __aiter__(self):
        return self

    async def __anext__(self):
        for item in self.items:
            return item
        raise StopAsyncIteration


class Run:
    """What a program calls. Its choices follow from the seed alone."""

    def __init__(self, seed):
        self.random, self.trace, self.plain_tensors = random.Random(seed), [], []
        self.alive_after_their_pass, self.passes_begun, self.pass_of_birth = 0, 0, {}

    def coin(self):
        return self.random.random() < 0.5

    def new(self, base=0):
        tensor = torch.tensor(int(base) + self.random.randrange(1000))
        self.pass_of_birth[id(tensor)] = self.passes_begun
        return tensor

    def new_or_raise(self):
        if self.coin():
            raise KeyError
        return self.new()

    def items(self):
        return [self.new() for _ in range(self.random.randrange(3))]

    def plain(self):
        tensor = self.new()
        tensor.mark = set()  # a weak reference to the tensor itself would make it escape
        self.plain_tensors.append(weakref.ref(tensor.mark))
        return tensor

    def use(self, value):
        self.trace.append(int(value))
        return True

    def log(self):
        self.trace.append("raised")
        self.plain_tensors.clear()  # an exception leaves the block's locals to its handler

    def begin_pass(self):
        self.alive_after_their_pass += sum(weak() is not None for weak in self.plain_tensors)
        self.plain_tensors.clear()
        self.passes_begun += 1

    def is_old(self, tensor):
        """Reads only the address, which a released tensor still has."""
        return self.pass_of_birth[id(tensor)] < self.passes_begun

    def stream(self, items=None):
        return AsyncItems(self.items() if items is None else items)

    def execute(self, cells, manager):
        @contextlib.contextmanager
        def wrapper():
            with manager():
                yield

        def finish(coroutine):
            with contextlib.suppress(StopIteration):
                coroutine.send(None)

        names = {name: getattr(self, name) for name in vars(Run) if not name.startswith("_")}
        names |= {"arena": manager, "wrapper": wrapper, "finish": finish, "torch": torch}
        names |= {"suppress": contextlib.suppress, "quiet": contextlib.suppress(KeyError)}
        names |= {"AsyncQuiet": AsyncQuiet, "passes": iter(range(1, PASSES + 1))}
        with contextlib.suppress(NameError):  # the test of a `while` read a deleted name
            for cell in cells:
                exec(cell, names)
        return self


@pytest.mark.parametrize("scope", ["function", "coroutine", "module", "notebook"])
def test_only_names_that_no_later_pass_reads_are_released(scope):
    unreleased_without_arenas = 0
    for seed in range(SEEDS):
        sources = ["\n".join(lines) for lines in Writer(seed, scope).cells()]
        cells = [compile(source, f"<seed {seed}>", "exec") for source in sources]
        try:
            expected = Run(seed).execute(cells, contextlib.nullcontext)
            actual = Run(seed).execute(cells, arena)
            assert actual.trace == expected.trace
            assert actual.alive_after_their_pass == 0
        except Exception as error:
            error.add_note("\n".join([f"seed {seed}:", *sources]))
            raise
        unreleased_without_arenas += expected.alive_after_their_pass
    assert unreleased_without_arenas > SEEDS
