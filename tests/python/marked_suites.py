"""Runs a suite under the plugin, in a pytest of its own.

A test in it whose name has `fails` must fail, one with `warns` must warn, and no other.
"""

import re

RECORDER = """
    import gc, torch
    gc.freeze()  # so that a census walks what the tests made, and not what torch imported

    def pytest_runtest_logreport(report):
        if report.when == "call" or report.failed:
            print(f"\\nOUTCOME {report.nodeid} {report.outcome}")

    def pytest_warning_recorded(warning_message, nodeid):
        if warning_message.category.__name__ == "ArenaWarning":
            print(f"\\nWARNED {nodeid}")
"""


def run_and_check_verdicts(pytester, suite, count):
    """Returns the names of the errors, sorted."""
    pytester.makepyfile(suite=suite), pytester.makeconftest(RECORDER)
    flags = "suite.py", "--torcharena-leaks", "--doctest-modules", "--tb=short"
    output = pytester.runpytest_subprocess(*flags).stdout.str()
    outcomes = dict(re.findall(r"^OUTCOME (\S+) (\w+)", output, re.MULTILINE))
    assert len(outcomes) == count, output
    wrong = [
        name for name, it in outcomes.items() if it != ("failed" if "fails" in name else "passed")
    ]
    assert not wrong, wrong
    warned = re.findall(r"^WARNED (\S+)", output, re.MULTILINE)
    assert warned == [name for name in outcomes if "warns" in name], warned
    return sorted(re.findall(r"^E +(?:\w+\.)*(\w+Error)", output, re.MULTILINE))
