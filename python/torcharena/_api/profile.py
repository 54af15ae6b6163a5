"""The report of an arena with `profile=True`."""

from dataclasses import replace

from .._errors import ArenaError
from .._loader import checks
from .._loader.extension import native
from .._report import advice
from .._report.peak import Profile
from .._report.report import Report


def report_on(block: native.Arena) -> Report:
    profile = Profile.of(block)
    if profile is None and checks.setting() == "off":
        return Report.of("Nothing was measured, since TORCHARENA=off is set", [])
    if profile is None:
        raise ArenaError(
            "report() needs arena(profile=True), and a block that has been entered. For a "
            "decorator, call the report() of the decorated function, once that has run."
        )
    history = block._history()
    own = history.arenas[0]
    arena = "the arena" if own.name is None else f"the arena {own.name!r}"
    report = Report.of(f"Memory of {arena} at {own.line}", [], None, history, profile)
    return replace(report, _outcome="measured", advice=advice.for_block(block._traces(False)))
