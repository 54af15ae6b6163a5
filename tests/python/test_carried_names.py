"""A name that the next pass reads is carried to it, and every other name is still released."""

import asyncio
import contextlib
import textwrap
import types

import pytest
import torch

from torcharena import ReleasedError, arena, is_released


def cells(*sources, **names):
    names |= {"torch": torch, "arena": arena, "suppress": contextlib.suppress}
    for source in sources:
        exec(textwrap.dedent(source), names)
    return names


def in_a_function(source):
    body = textwrap.indent(textwrap.dedent(source), "    ")
    return cells(f"def run():{body.rstrip()}\n    return locals()")["run"]()


scopes = pytest.mark.parametrize("run", [cells, in_a_function])

# On the second pass, `new()` raises and `items` is empty.
SKIPPED_ASSIGNMENTS = {
    "except": "try: h = new()\nexcept KeyError: pass\nseen.append(h + 1)",
    "except*": "try: h = new()\nexcept* KeyError: pass\nseen.append(h + 1)",
    "handler": "try: h = new()\nexcept KeyError: seen.append(h + 1)",
    "finally": "with suppress(KeyError):\n try: h = new()\n finally: seen.append(h + 1)",
    "suppress": "with suppress(KeyError): h = new()\nseen.append(h + 1)",
    "unknown manager": "m = suppress(KeyError)\nwith m: h = new()\nseen.append(h + 1)",
    "match": "match items:\n case [_]: h = new()\nseen.append(h + 1)",
    "empty loop": "for _ in items: h = new()\nseen.append(h + 1)",
    "break": "for _ in range(2):\n if step: break\n h = new()\nseen.append(h + 1)",
    "continue": "for _ in range(2):\n if step: continue\n h = new()\nseen.append(h + 1)",
    "comprehension": "if not step: h = new()\n[h for h in items]\nseen.append(h + 1)",
    "closure": "f = lambda: h + 1\nif not step: h = new()\nseen.append(f())\ndel f",
}


@scopes
@pytest.mark.parametrize("skip", SKIPPED_ASSIGNMENTS)
def test_a_name_whose_assignment_any_path_can_skip_is_carried(run, skip):
    names = run(f"""
seen = []
for step, items in enumerate([[1], []]):
    new = lambda step=step: {{0: torch.ones(())}}[step]
    with arena():
        plain = torch.ones(())
{textwrap.indent(SKIPPED_ASSIGNMENTS[skip], " " * 8)}
""")
    assert names["seen"][-1] == 2 and is_released(names["plain"])


def test_code_that_only_a_handler_leads_to_is_followed():
    async def stream():
        yield 1

    async def run(total):
        with arena():
            async for _ in stream():
                plain = torch.ones(())
            try:
                while True:
                    next(iter([]))
            except StopIteration:
                pass
            total = total + plain
        return total, plain

    total, plain = asyncio.run(run(1))
    assert total == 2 and is_released(plain)


@scopes
@pytest.mark.parametrize(
    "loop",
    [
        "for _ in range(3):\n y = h + 1\n with arena(): h = y + 0",
        "while h < 3:\n with arena(): y = y + 1; h = y + 0",
        "for i in range(9):\n if i == 3: h + 0; break\n with arena(): y = y + 1; h = y + 0",
        "for i in range(2):\n if not i:\n  with arena(): h = y + 3\n else: h + 0; break",
        "while y < 9:\n y = y + 1\n if y < 2:\n  with arena(): h = y + 2\n else: h + 0; break",
        "for _ in range(3):\n y = h + 1\n for _ in range(2):\n  with arena(): h = y + 0",
    ],
)
def test_a_name_that_the_next_pass_reads_outside_the_block_is_carried(run, loop):
    assert run(f"\nh = y = torch.zeros(())\n{loop}")["h"] == 3


@scopes
@pytest.mark.parametrize("stored", ["(h + k for k in items)", "iter(h + k for k in items)"])
def test_a_name_that_a_stored_generator_reads_is_carried(run, stored):
    names = run(f"""
        items, later = [1, 2], None
        for step in range(2):
            seen = next(later) if step else None
            with arena():
                h, summed = torch.ones(()), torch.ones(())
                later, total = {stored}, sum(summed + k for k in items).item()
    """)
    assert names["seen"] == 2 and is_released(names["summed"])


@scopes
def test_a_training_loop_releases_its_locals(run):
    names = run("""
        model, loader = torch.nn.Linear(2, 1), [torch.ones(3, 2)] * 2
        for epoch in range(2):
            for batch in loader:
                with arena():
                    for row in batch:
                        part = model(row)
                        part.sum().backward()
                    for _ in range(2):
                        noisy = batch + 1
                    with torch.autocast("cpu"), torch.enable_grad():
                        loss = model(noisy).sum()
                    try:
                        loss.backward()
                    finally:
                        model.zero_grad()
    """)
    assert all(is_released(names[name]) for name in ("part", "noisy", "loss"))


@pytest.mark.parametrize("manager", ["arena", "wrapper"])
@pytest.mark.parametrize(
    "source",
    [
        "for batch in loader:\n with {}(): loss = torch.ones(())\n loss.item()",
        "for batch in loader:\n with {}(): loss = torch.ones(())\nloss.item()",
        "while loader.pop():\n with {}(): loss = torch.ones(())\n loss.item()",
        "while loader.pop():\n with {}(): loss = torch.ones(())\nloss.item()",
        "for epoch in loader:\n for _ in loader:\n  with {}(): loss = torch.ones(())\n loss.item()",
    ],
)
def test_using_a_local_after_the_block_is_an_error_in_a_loop_too(source, manager):
    with pytest.raises(ReleasedError):
        cells(source.format(manager), loader=[0, 1, 2], wrapper=lambda: arena())


HELPERS = {
    "function": "def step(): return h + 1",
    "lambda": "step = lambda: h + 1",
    "method": "class Net(torch.nn.Module):\n def forward(self): return h + 1\nstep = Net()",
    "decorated": "@torch.no_grad()\ndef step(): return h + 1",
    "nested": "def step(): return [h + 1 for _ in range(1)][0]",
    "hook": "net = torch.nn.Identity()\nnet.register_forward_hook(lambda *_: h + 1)\n"
    "step = lambda: net(0)",
    "generator": "step = (h + 1 for _ in range(9)).__next__",
}
LOOP = "h = torch.zeros(())\nfor _ in range(3):\n with arena(): plain = step(); h = plain + 0"


@pytest.mark.parametrize("helper", HELPERS)
@pytest.mark.parametrize("earlier_cell", [False, True])
def test_a_module_level_name_that_a_helper_reads_is_carried(helper, earlier_cell):
    sources = [HELPERS[helper], LOOP]
    names = cells(*sources) if earlier_cell else cells("\n".join(sources))
    assert names["h"] == 3 and is_released(names["plain"])


def test_helpers_that_come_and_go_between_runs_of_one_code_object_are_seen():
    block = compile("with arena(): h = torch.ones(())", "<cell>", "exec")
    names, released = cells(), []
    for source in ["pass", "def f(): return h", "def f(): return 0", "def f(): return h", "del f"]:
        exec(source, names)
        exec(block, names)
        released.append(is_released(names["h"]))
    assert released == [True, False, True, False, True]


def test_a_function_of_another_namespace_carries_nothing():
    foreign = cells("def f(): return h")["f"]
    assert is_released(cells("with arena(): h = torch.ones(())", f=foreign)["h"])


def test_a_comprehension_in_a_module_level_block_carries_nothing():
    source = "with arena(): h = torch.ones(2); [h[i] for i in (0, 1)]; sum(h[i] for i in (0, 1))"
    assert is_released(cells(source)["h"])


@scopes
def test_each_of_many_blocks_and_names_gets_its_own_answer(run):
    numbers = range(200)
    start = "".join(f"\nh{n} = torch.zeros(())" for n in numbers)
    blocks = "".join(f"\n y = h{n} + 1\n with arena(): p{n} = y + 0; h{n} = y + 0" for n in numbers)
    names = run(f"{start}\nfor _ in range(2):{blocks}")
    assert all(names[f"h{n}"] == 2 and is_released(names[f"p{n}"]) for n in numbers)


SKIPS = """
    seen = []
    for step in range(2):
        with arena():
            with {}():
                h = {{0: torch.ones(())}}[step]
            seen.append(h.item())
"""


@scopes
@pytest.mark.parametrize("name", ["no_grad", "stream", "open", "torch.autocast"])
def test_a_manager_is_known_by_what_it_is_and_not_by_its_name(run, name):
    swallowing = lambda: contextlib.suppress(KeyError)  # noqa: E731
    source = SKIPS.format(name.replace("torch.", "fake."))
    names = dict.fromkeys(["no_grad", "stream", "open"], swallowing)
    names["fake"] = types.ModuleType("torch")
    names["fake"].autocast = swallowing
    if run is in_a_function:
        body = textwrap.indent(textwrap.dedent(source), "    ")
        source = f"def run():{body}    return seen\nseen = run()"
    assert cells(source, **names)["seen"] == [1, 1]


def test_a_name_that_comes_to_mean_another_manager_is_looked_at_again():
    body = "with arena():\n   with mode(): h = make(step)\n   h.item()"
    names = cells(f"def run():\n for step in range(2):\n  {body}\n return h")
    names |= {"mode": torch.no_grad, "make": lambda step: torch.ones(())}
    assert is_released(names["run"]())
    names |= {"mode": lambda: contextlib.suppress(KeyError)}
    names["make"] = lambda step: {0: torch.ones(())}[step]
    assert names["run"]() == 1


def test_a_range_of_the_programs_own_may_be_empty():
    source = """
        for step in 0, 1:
            with arena():
                for _ in range(3): h = torch.ones(())
                h.item()
    """
    assert cells(source, range=lambda _, counts=[[], [0]]: counts.pop())["h"] == 1


LOOKUPS = {
    "locals": ("", "locals().get('h', 0)"),
    "vars": ("", "vars().get('h', 0)"),
    "eval": ("", "eval('h') if step else 0"),
    "frame": ("import sys", "sys._getframe().f_locals.get('h', 0)"),
}
MODULE_LOOKUPS = {
    "globals": ("", "globals().get('h', 0)"),
    "a variable for them": ("names = globals()", "names.get('h', 0)"),
    "a helper": ("def last(name): return globals().get(name, 0)", "last('h')"),
}


@pytest.mark.parametrize(
    ("run", "lookup"),
    [(cells, it) for it in LOOKUPS | MODULE_LOOKUPS] + [(in_a_function, it) for it in LOOKUPS],
)
def test_a_name_that_the_next_pass_looks_up_as_text_is_carried(run, lookup):
    setup, read = (LOOKUPS | MODULE_LOOKUPS)[lookup]
    names = run(f"""
        {setup}
        for step in range(3):
            with arena():
                h = torch.ones(()) + ({read})
    """)
    assert names["h"] == 3


def test_the_attributes_of_an_object_are_no_lookup_of_variables():
    source = (
        "for _ in range(2):\n with arena():\n  vars(torch.nn.ReLU().eval())\n  h = torch.ones(())"
    )
    assert is_released(cells(source)["h"])
