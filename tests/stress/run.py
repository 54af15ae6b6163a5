"""Several threads use the library at random, on poisoned memory, and check their values.

The seed fixes each thread's choices but not how the threads interleave, so a failure may take a few
runs to come back. The work runs in a child process, which this one watches for a crash or a hang.
"""

import argparse
import faulthandler
import multiprocessing
import os
import random
import signal
import sys
import time


def work(options, pipe):
    faulthandler.enable()
    os.environ["TORCHARENA"] = "poison"
    import workers  # here, since torcharena reads its setting on import

    workers.run(options, pipe.send)


def supervise(child, pipe, patience):
    """The child's last word: a count of each action if it passed, and otherwise the cause."""
    while pipe.poll(patience):
        try:
            if (message := pipe.recv()) is not None:  # None says that every thread has moved on
                return message
        except EOFError:
            child.join()
            code = child.exitcode
            return f"crash: {signal.Signals(-code).name if code < 0 else f'exit code {code}'}"
    os.kill(child.pid, signal.SIGABRT)  # makes it print each thread's stack
    child.join(10)
    return f"hang: a thread made no progress for {patience:g} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("--only", default="", help="a regular expression for the actions' names")
    parser.add_argument("--patience", type=float, default=120, help="seconds that count as a hang")
    options = parser.parse_args()
    print(f"seed {options.seed}", flush=True)

    pipe, childs_end = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=work, args=(options, childs_end))
    start = time.monotonic()
    child.start()
    childs_end.close()
    try:
        outcome = supervise(child, pipe, options.patience)
        if isinstance(outcome, dict):
            for name, count in outcome.items():
                print(f"{count:>9,}  {name}")
            child.join(options.patience)
            if never := [name for name, count in outcome.items() if not count]:
                outcome = f"too short a run, since these never ran: {', '.join(never)}"
            elif child.exitcode == 0:
                return print("passed")
            else:
                outcome = f"crash or hang on the way out: exit code {child.exitcode}"
    finally:
        child.kill()
    sys.exit(f"FAILED with seed {options.seed} after {time.monotonic() - start:.0f} s\n{outcome}")


if __name__ == "__main__":
    main()
