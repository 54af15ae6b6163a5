"""A report's page: its figures, its size, and what becomes of users' text."""

import html.parser
import re
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn

from support import MIB, isolated, mebibytes, place
from torcharena import arena, snapshot

VOID = {"meta", "br"}


@dataclass
class Element:
    tag: str
    attributes: dict
    children: list = field(default_factory=list)
    text: str = ""

    def all(self, tag=None, style=None):
        for child in self.children:
            styles = child.attributes.get("class", "").split()
            if tag in (None, child.tag) and style in (None, *styles):
                yield child
            yield from child.all(tag, style)


class Parser(html.parser.HTMLParser):
    """It fails on a tag that is not closed in order."""

    def __init__(self):
        super().__init__()
        self.open = [Element("document", {})]

    def handle_starttag(self, tag, attributes):
        self.open[-1].children.append(element := Element(tag, dict(attributes)))
        if tag not in VOID:
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        for element in self.open:
            element.text += data


def page_of(report):
    parser = Parser()
    parser.feed(report.to_html().encode().decode())
    [document] = parser.open
    return document


def weight(frame):
    return int(frame.attributes["style"].removeprefix("flex-grow:"))


def frames_in(frame):
    return frame.children[1].children


def test_the_flame_graph_goes_from_role_to_module_to_line_and_each_frame_is_its_parts():
    def step():
        return model(torch.ones(256, 1024)), torch.empty(3 * MIB // 8)

    pair = nn.Sequential(nn.Linear(1024, 1024, bias=False), nn.Tanh(), nn.Sigmoid())
    model = nn.Sequential()
    model.add_module("encoder", nn.Sequential(pair))
    with arena(profile=True) as block:
        step()
    root = next(page_of(block.report()).all(style="root"))
    assert weight(root) == block.stats.peak_bytes
    for frame in [root, *root.all(style="role"), *root.all(style="module")]:
        assert weight(frame) == sum(map(weight, frames_in(frame)))
    path, frame = [], root
    while frames_in(frame):
        frame = frames_in(frame)[0]
        path.append(frame.children[0].text)
    line = place(step, "model(")
    assert path == ["activation 3.0 MiB", "encoder.0 2.0 MiB", "0.1 1.0 MiB", f"{line} 1.0 MiB"]


def test_the_chart_stacks_lines_up_to_the_peak_and_names_them():
    def work():
        lasting = mebibytes(1)
        torch.empty(3 * MIB // 4)

    with arena(profile=True) as block:
        work()
    page = page_of(block.report())
    [chart] = page.all(style="chart")
    brief, lasting = (item.text for item in chart.all("li"))
    assert brief == f"{place(work, 'empty')} torch.empty(3 * MIB // 4)3.0 MiB"
    assert lasting.startswith("support.py") and lasting.endswith("1.0 MiB")

    def height(style):
        [area] = chart.all("path", style)
        levels = [float(it) for it in re.findall(r"V([\d.]+)", area.attributes["d"])]
        return max(levels) - min(levels)

    lower, upper = sorted([height("band0"), height("band1")])
    assert lower / upper in (0.25, 0.75) and "peak 4.0 MiB" in chart.text
    assert "leak" not in next(page.all(style="verdict")).text


def test_users_text_stays_text_and_the_page_refers_to_nothing_else():
    name = "'\"><img src=x onerror=y></title></style>&amp;"
    model = nn.Sequential()
    model.add_module(name + "\ud800\x1b", nn.Tanh())
    with arena(name, profile=True) as block:
        exec(compile("model(torch.ones(9))", name.replace("/", ""), "exec"))
    page = page_of(block.report())
    names = {name for element in page.all() for name in (element.tag, *element.attributes)}
    assert not names & {"img", "script", "link", "src", "href", "onerror"}
    assert not re.search(r"url\(|@import|https?:", block.report().to_html())
    [module] = next(page.all(style="root")).all(style="module")
    label = module.children[0]
    assert label.text.startswith(name) and label.attributes["title"].startswith(name)
    assert "\x1b" not in page.text and "onerror=y" in next(page.all("h1")).text


def test_a_huge_or_deep_model_makes_a_small_page():
    wide, deep = nn.Sequential(*(nn.Tanh() for _ in range(3000))), nn.Tanh()
    for _ in range(100):
        deep = nn.Sequential(nn.Tanh(), deep)
    with arena(profile=True) as block:
        for number in range(300):
            exec(compile("torch.ones(1)", f"<{number}>", "exec"))
        output = deep(wide(torch.ones(16, requires_grad=True)))
    assert len(block.report().peak) > 3000 and len(block.report().to_html()) < 100_000
    assert weight(next(page_of(block.report()).all(style="root"))) == block.stats.peak_bytes


@pytest.mark.parametrize("size", [0, 1])
def test_a_block_that_allocates_nothing_or_one_byte_has_a_page(size):
    with arena(profile=True) as block:
        torch.empty(size, dtype=torch.uint8)
    assert ("peak 1 B" in page_of(block.report()).text) == bool(size)


@isolated
def test_the_page_of_a_difference_lists_what_was_added():
    earlier, cache = snapshot(), {}
    cache["<b>"] = mebibytes(3)
    [section] = page_of(snapshot() - earlier).all("section")
    assert section.text.startswith("Added") and "cache['<b>']" in section.text
