"""The `torcharena` command."""

import argparse
import sys

from .._loader import adapter, cache, checks


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torcharena")
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser(
        "run",
        help="watch a program and report what kept growing",
        usage="torcharena run [options] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Runs a program unchanged, releases nothing, and reports on stderr at its end.",
        allow_abbrev=False,
    )
    run.add_argument("--json", metavar="FILE", help="also write the report as JSON")
    run.add_argument("--html", metavar="FILE", help="also write the report as a web page")
    run.add_argument("--limit", metavar="SIZE", help="a budget for CPU tensors, such as 2GiB")
    run.add_argument("--fail-on-leak", action="store_true", help="exit with 23 if anything grew")
    run.add_argument("--stacks", action="store_true", help="record the call stack of each birth")
    run.add_argument(
        "--suppress",
        metavar="PATTERN",
        action="append",
        default=[],
        help="leave out leaks whose file or holder contains this; * matches any text",
    )
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    run.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")

    doctor = commands.add_parser("doctor", help="check this installation and run a self-test")
    doctor.add_argument(
        "--import",
        dest="imports",
        metavar="MODULE",
        action="append",
        default=[],
        help="load this first, to see what it brings into the process",
    )
    doctor.add_argument("--json", action="store_true", help="print JSON, for a bug report")

    build = commands.add_parser(
        "build-adapter",
        help="compile the adapter for this torch now, instead of at the first import",
        description="Makes sure that there is an adapter for this torch, and prints its path.",
    )
    build.add_argument("--force", action="store_true", help="compile even if there is one already")
    return parser


def main() -> int | str | None:
    """Returns what `sys.exit` takes."""
    options = _parser().parse_args()
    if options.command == "doctor":
        from . import doctor

        return doctor.main(options.imports, options.json)
    try:
        checks.check()
        if options.command == "build-adapter":
            print(cache.build(again=True) if options.force else adapter.find())
            return 0
        from . import run
    except ImportError as error:
        print(f"torcharena: {error}", file=sys.stderr)
        return 2
    return run.main(options)
