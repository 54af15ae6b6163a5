"""What MkDocs needs in order to show two files that are written for other readers too."""

import re
from pathlib import Path


def on_page_markdown(markdown, *, page, config, files):
    if page.file.src_uri == "changelog.md":
        changelog = Path(config.config_file_path).with_name("CHANGELOG.md")
        return changelog.read_text(encoding="utf-8").replace("](docs/", "](")
    return re.sub(r"^```rust.*?\n(.*?)^```", _as_rustdoc_shows_it, markdown, flags=re.M | re.S)


def _as_rustdoc_shows_it(block):
    """Without attributes such as `no_run`, and without the lines that start with `# `."""
    return "```rust\n" + re.sub(r"^# .*\n", "", block[1], flags=re.M) + "```"
