"""Random nests of arenas, compared with a model that knows only who refers to what."""

import dataclasses

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torcharena import arena, is_released, keep, unscoped

ACTIONS = ["new", "new", "view", "alias", "box", "store", "keep", "escape", "delete"]
simple = st.tuples(st.sampled_from(ACTIONS), st.integers(0, 30))
programs = st.recursive(
    st.lists(simple, max_size=6),
    lambda inner: st.lists(
        simple
        | st.tuples(st.sampled_from(["locals", "locals", "none", "off"]), st.booleans(), inner),
        max_size=7,
    ),
    max_leaves=25,
)


@dataclasses.dataclass(eq=False)
class Thing:
    """A tensor, or with `items` a list."""

    number: int
    owner: object = None
    base: object = None
    items: tuple = ()
    released: bool = False

    def tensors(self):
        return [t for item in self.items for t in item.tensors()] if self.items else [self]


class Model:
    """Writes a program and works out, as it goes, what each block will release."""

    def __init__(self):
        self.lines, self.names, self.stored, self.all = [], {}, [], []
        self.arenas = [None]

    def emit(self, line, depth):
        self.lines.append("    " * depth + line)

    def bind(self, thing, expression, depth):
        name = f"v{len(self.lines)}"
        self.names[name] = thing
        self.emit(f"{name} = {expression}", depth)

    def make(self, **fields):
        self.all.append(Thing(len(self.all), **fields))
        return self.all[-1]

    def usable(self):
        return [
            n for n, thing in self.names.items() if not any(t.released for t in thing.tensors())
        ]

    def act(self, action, pick, depth):
        names, here = self.usable(), self.arenas[-1]
        if action == "new" or not names:
            thing = self.make(owner=here)
            return self.bind(thing, f"torch.full((2,), {thing.number}.0)", depth)
        name = names[pick % len(names)]
        thing = self.names[name]
        with_bases = [t for it in thing.tensors() for t in (it, it.base) if t]
        if action == "view" and not thing.items:
            self.bind(self.make(owner=here, base=thing.base or thing), f"{name}[:]", depth)
        elif action == "alias":
            self.bind(thing, name, depth)
        elif action == "box":
            other = names[pick // 3 % len(names)]
            self.bind(self.make(items=(thing, self.names[other])), f"[{name}, {other}]", depth)
        elif action == "store":
            self.stored.append(thing)
            self.emit(f"stored.append({name})", depth)
        elif action == "keep":
            self.emit(f"keep({name})", depth)
            for tensor in with_bases:
                tensor.owner = None
        elif action == "escape" and here:
            self.emit(f"{here}.escape({name})", depth)
            for tensor in with_bases:
                if tensor.owner == here:
                    tensor.owner = self.arenas[-2]
        elif action == "delete":
            self.emit(f"del {name}", depth)
            del self.names[name]

    def block(self, policy, raises, body, depth):
        label, outer_names = f"a{len(self.lines)}", set(self.names)
        opening = "unscoped()" if policy == "off" else f"arena(release={policy!r}) as {label}"
        self.emit("try:", depth)
        self.emit(f"with {opening}:", depth + 1)
        self.arenas.append(None if policy == "off" else label)
        self.run(body, depth + 2)
        self.emit("raise KeyError" if raises else "pass", depth + 2)
        self.emit("except KeyError: pass", depth)
        self.arenas.pop()
        members = [thing for thing in self.all if thing.owner == label]
        if policy == "locals" and not raises:
            outside = self.stored + [t for name, t in self.names.items() if name in outer_names]
            held = {tensor for thing in outside for tensor in thing.tensors()}
            named = {tensor for thing in self.names.values() for tensor in thing.tensors()}
            for thing in sorted(members, key=lambda thing: thing.base is None):
                viewed = any(t.base is thing and not t.released for t in held | named)
                thing.released = thing not in held and not viewed
        for thing in members:
            thing.owner = self.arenas[-1]

    def run(self, program, depth):
        for step in program:
            if len(step) == 2:
                self.act(*step, depth)
            elif depth < 11:  # Python allows twenty nested blocks
                self.block(*step, depth)


def check(thing, value):
    if thing.items:
        for item, element in zip(thing.items, value, strict=True):
            check(item, element)
    else:
        assert is_released(value) == thing.released
        assert thing.released or value.tolist() == [(thing.base or thing).number] * 2


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(programs, st.booleans())
def test_random_programs_release_just_what_the_model_does(program, at_module_level):
    model = Model()
    if not at_module_level:
        model.emit("def run():", 0)
    model.block("locals", False, program, 0 if at_module_level else 1)
    model.emit("found = locals()" if at_module_level else "    return locals()\nfound = run()", 0)
    names = {"torch": torch, "arena": arena, "keep": keep, "unscoped": unscoped, "stored": []}
    exec("\n".join(model.lines), names)
    for name, thing in model.names.items():
        check(thing, names["found"][name])
    for thing, value in zip(model.stored, names["stored"], strict=True):
        check(thing, value)
