"""The `torcharena` command."""

import argparse
import sys

from .._loader import checks

RUN_FLAGS_WITH_VALUES = (
    "--json",
    "--html",
    "--every",
    "--limit",
    "--memory",
    "--spill-folder",
    "--suppress",
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torcharena")
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser(
        "run",
        help="run a program within a memory limit, or report its peak and what kept growing",
        usage="torcharena run [options] (SCRIPT | -m MODULE | -c CODE | -) [ARGS ...]",
        description="Runs a program as python does, releases nothing, and reports on stderr at "
        "its end. SCRIPT may also be a folder or a zip file with a __main__.py.",
        allow_abbrev=False,
    )
    run.add_argument(
        "--memory",
        metavar="SIZE",
        help="keep the program and its children under this much resident memory, by moving tensors "
        "to disk: such as 2GiB, 80%% or auto",
    )
    run.add_argument("--spill-folder", metavar="DIR", help="where those tensors go")
    run.add_argument("--json", metavar="FILE", help="also write the report as JSON")
    run.add_argument("--html", metavar="FILE", help="also write the report as a web page")
    run.add_argument(
        "--every", metavar="SECONDS", type=float, help="rewrite those files as the program runs"
    )
    run.add_argument(
        "--limit",
        metavar="[DEVICE=]SIZE",
        action="append",
        default=[],
        help="a budget, such as 2GiB for each device or cuda=20GiB for each GPU; repeatable",
    )
    run.add_argument("--fail-on-leak", action="store_true", help="exit with 23 if anything grew")
    run.add_argument("--stacks", action="store_true", help="record the call stack of each birth")
    run.add_argument(
        "--suppress",
        metavar="PATTERN",
        action="append",
        default=[],
        help="leave out leaks whose file, function or holder has this; * matches any text",
    )

    diff = commands.add_parser(
        "diff",
        help="compare two JSON reports, and fail if the peak grew",
        description="Says which roles, modules and lines of the peak grew or shrank, and which "
        "leaks are new or gone.",
    )
    diff.add_argument("old", metavar="OLD.json", help="the report from before a change")
    diff.add_argument("new", metavar="NEW.json", help="the report from after it")
    diff.add_argument(
        "--fail-over",
        metavar="SIZE|PERCENT",
        help="exit with 23 if any device's peak grew by more than this, such as 100MiB or 5%%",
    )

    doctor = commands.add_parser("doctor", help="check this installation, and probe each hook")
    doctor.add_argument(
        "--import",
        dest="imports",
        metavar="MODULE",
        action="append",
        default=[],
        help="load this first, to see what it brings into the process",
    )
    doctor.add_argument(
        "--gpu", action="store_true", help="check the current GPU instead, and time spilling there"
    )
    doctor.add_argument("--json", action="store_true", help="print JSON, for a bug report")

    build = commands.add_parser(
        "build-adapter",
        help="compile the adapter for this torch now, instead of at the first import",
        description="Makes sure that there is an adapter for this torch, and prints its path.",
    )
    build.add_argument("--force", action="store_true", help="compile even if there is one already")
    return parser


def _parse(arguments: list[str]) -> argparse.Namespace:
    """The program's own arguments never reach argparse, which would drop or interpret some."""
    if arguments[:1] != ["run"]:
        return _parser().parse_args(arguments)
    end = 1
    while end < len(arguments) and arguments[end].startswith("-"):
        if arguments[end] in ("--", "-") or arguments[end].startswith(("-m", "-c")):
            break
        end += 2 if arguments[end] in RUN_FLAGS_WITH_VALUES else 1
    options = _parser().parse_args(arguments[:end])
    options.program = arguments[end:]
    return options


def main() -> int:
    options = _parse(sys.argv[1:])
    if options.command == "run":
        from . import run

        return run.main(options)
    if options.command == "diff":
        from . import diff

        return diff.main(options.old, options.new, options.fail_over)
    if options.command == "doctor":
        from . import doctor

        return doctor.main(options.imports, options.json, options.gpu)
    from .._loader import adapter, cache

    try:
        checks.check()
        print(cache.build(again=True) if options.force else adapter.find())
    except ImportError as error:
        print(f"torcharena: {error}", file=sys.stderr)
        return 2
    return 0
