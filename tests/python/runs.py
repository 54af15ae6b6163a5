"""Runs a program under `torcharena run`, and reads its report."""

import json
import textwrap
from types import SimpleNamespace

from outside import measured

RUN = "-m", "torcharena", "run"


def run(folder, source, *arguments, flags=(), launcher=(), **environment):
    """The result of `measured`, with the JSON as `report` and its `job`."""
    script, file = folder / "job.py", folder / "report.json"
    script.write_text(textwrap.dedent(source))
    ran = measured(*RUN, "--json", file, *flags, *launcher, script, *arguments, **environment)
    assert file.exists() and "report failed" not in ran.stderr, ran.stderr
    report = json.loads(file.read_text())
    file.unlink()
    job = SimpleNamespace(**report["job"])
    assert sum(job.parts.values()) == job.peak_bytes and min(job.parts.values()) >= 0
    return SimpleNamespace(**vars(ran), report=report, job=job)


def leaks(ran):
    return [group for group in ran.report["groups"] if group["kind"] == "leak"]
