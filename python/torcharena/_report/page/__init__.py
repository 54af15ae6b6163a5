"""A report as one HTML page, with no script and no other file."""

from importlib.resources import files

from ..._lines import rank_prefix
from ..model import Contents
from ..peak import notable
from ..text import summary
from . import chart, job, memory, survivors
from .markup import section, text

# Even if a user's text did become markup, it could neither run nor fetch anything.
POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render(report: Contents) -> str:
    title = text(rank_prefix(report.rank) + _sentence(report.title.removeprefix("torcharena: ")))
    style = "verdict alarm" if report.leaks or report._resident_growth else "verdict"
    verdict, separator, details = _sentence(summary(report)).partition("; ")
    body = [
        f"<p class=brand>torcharena</p><h1>{title}</h1>",
        f"<p class='{style}'><b>{text(verdict)}</b>{text(separator + details)}</p>",
    ]
    body += job.sections(report._job) if report._job else ()
    body += job.advice(report.advice)
    body += job.processes(report._job) if report._job else ()
    for profile in notable(report._profiles):
        body += (part for device in profile.devices for part in memory.sections(profile, device))
    body += memory.arrays(report._large_arrays)
    if not report._profiles and any(size for _, size in report.timeline):
        body.append(section("Memory over time on cpu", "", chart.in_total(report.timeline)))
    body += survivors.sections(report)
    sheet = files(__name__).joinpath("style.css").read_text(encoding="utf-8")
    return (
        "<!doctype html><html lang=en><meta charset=utf-8>"
        '<meta name=viewport content="width=device-width, initial-scale=1">'
        f'<meta http-equiv=Content-Security-Policy content="{POLICY}">'
        f"<title>{title}</title><style>{sheet}</style>\n" + "\n".join(body) + "\n</html>\n"
    )


def _sentence(words: str) -> str:
    return words[:1].upper() + words[1:]
