"""The warnings of a dry run, for uses of what a real run would have released."""

import torch

from .._lines import Line, line_table
from .._loader.extension import native
from .released import explain
from .warn import warn_once


def mark_dry_run(tensor: torch.Tensor, record: native.ReleaseRecord) -> None:
    # The mark is native: torch acts differently on a subclass, an attribute or a weak reference.
    native.warn_on_use(tensor, f"dry run: {explain(record, 'would have been released')}")


def warn_dry_run_close(label: str, arena_line: Line) -> None:
    lines = [f"dry run: this {label} would have been closed.", *line_table(("closed", arena_line))]
    warn_once("\n".join(lines), native.user_line())
