"""The examples and the manual's code run, and print what the manual shows.

| A block that opens with    | Is                                                         |
|----------------------------|------------------------------------------------------------|
| `python`                   | Joined with the page's other such blocks, as `example.py`  |
| `text title="Output"`      | The next part of what `example.py` prints                  |
| `python title="train.py"`  | Saved under that name, for the commands below it           |
| `console`                  | One `$ command`, which is run, and then all that it prints |

In output, `...` matches any text, and lines may be wrapped.
"""

import doctest
import importlib.metadata
import re
import shlex
import tomllib

import pytest

import torcharena
from support import ROOT, python, succeeds
from torcharena._loader.checks import OLDEST_TORCH

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks_in(page):
    """The language, title and text of each fenced block."""
    fence = r'^```(\w*)(?: title="(.*?)")?[^\n]*\n(.*?)^```$'
    return re.findall(fence, page.read_text(), re.MULTILINE | re.DOTALL)


def example_in(page):
    blocks = blocks_in(page)
    return "\n".join(text for language, title, text in blocks if language == "python" and not title)


def has_commands(page):
    return any(language == "console" for language, _, _ in blocks_in(page))


def name_of(page):
    return str(page.relative_to(ROOT))


def assert_shows(shown, printed):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(shown, printed, flags), f"{shown}\nbut:\n{printed}"


@pytest.mark.parametrize("page", list(filter(example_in, PAGES)), ids=name_of)
def test_the_python_on_each_page_runs_from_top_to_bottom(page, tmp_path):
    (tmp_path / "example.py").write_text(example_in(page))
    printed = succeeds(python("example.py", cwd=tmp_path, OMP_NUM_THREADS="1"))
    outputs = [text for _, title, text in blocks_in(page) if title == "Output"]
    assert_shows("...".join(["", *map(str.strip, outputs), ""]), printed)


@pytest.mark.parametrize("page", list(filter(has_commands, PAGES)), ids=name_of)
def test_the_commands_on_each_page_print_what_it_shows(page, tmp_path):
    for language, title, text in blocks_in(page):
        if language == "python" and title:
            (tmp_path / title).write_text(text)
        elif language == "console":
            command, shown = text.split("\n", 1)
            program, *arguments = shlex.split(command.removeprefix("$ "))
            module = [] if program == "python" else ["-m", program]
            result = python(*module, *arguments, cwd=tmp_path, OMP_NUM_THREADS="1")
            assert_shows(shown, result.stdout + result.stderr)
            assert result.returncode == (1 if shown.startswith("Traceback") else 0)


def test_no_python_block_is_left_out_of_those_tests():
    for page in PAGES:
        titles = [title for language, title, _ in blocks_in(page) if language == "python"]
        assert len(titles) == page.read_text().count("```py"), page
        assert has_commands(page) or not any(titles), page


def test_every_public_name_is_in_the_index_and_has_an_api_entry():
    index = (ROOT / "docs/reference.md").read_text()
    entries = "".join(page.read_text() for page in (ROOT / "docs/api").glob("*.md"))
    for name in torcharena.__all__:
        assert f"`{name}`" in index
        assert f"::: torcharena.{name}\n" in entries or name == "__version__"


def test_links_between_pages_lead_somewhere():
    links = [
        page.parent / link
        for page in PAGES
        for link in re.findall(r"\]\(([^):#]+)[)#]", page.read_text())
    ]
    assert links and [link for link in links if not link.exists()] == []


def test_every_pin_of_torch_is_the_same_and_the_package_itself_has_none():
    files = [ROOT / "pyproject.toml", ROOT / "examples/sparse_solve/pyproject.toml", *PAGES]
    pins = {pin for file in files for pin in re.findall(r"torch==([\d.]+\d)", file.read_text())}
    assert len(pins) == 1
    assert tomllib.loads(files[0].read_text())["project"]["dependencies"] == [
        "torch>={}.{}".format(*OLDEST_TORCH)
    ]


@pytest.mark.slow
def test_a_pretrained_resnet_classifies_a_photo_the_same_in_an_arena():
    output = succeeds(python(ROOT / "examples" / "classify_photo.py"))
    assert "identical" in output and "palace" in output


def test_the_version_is_the_distributions():
    assert torcharena.__version__ == importlib.metadata.version("torcharena")
