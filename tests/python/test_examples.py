"""The examples and the manual's code run."""

import importlib.metadata
import re
import tomllib

import pytest

import torcharena
from support import ROOT, python, succeeds
from torcharena._loader.checks import OLDEST_TORCH

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples_in, PAGES)), ids=lambda page: page.name)
def test_the_python_on_each_page_runs_from_top_to_bottom(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(examples_in(page)))
    succeeds(python("page.py", cwd=tmp_path))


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
