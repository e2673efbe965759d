"""The tests that come with numba.cuda, unchanged, under `refnet run` and on Numba's simulator.

    python benchmarks/numba_suite.py FOLDER [--only emulator] [--match test_atomics] [--retry]

They are numba-cuda's where that is installed, and else those of Numba's built-in target. Each
result is added to a file in FOLDER, so a run can be stopped and taken up again. numba-cuda's tests
need filecheck, from the dev extra, and this script needs Linux.

A test counts as one that launches kernels if it was seen to launch one on either executor. So does
every test that did not pass on the emulator, since it may have stopped before its launch.
"""

import argparse
import inspect
import json
import os
import pkgutil
import re
import signal
import subprocess
import sys
import time
import unittest
from collections import Counter
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

PACKAGES = ("numba.cuda.tests.cudapy", "numba.cuda.tests.doc_examples")
COMMANDS = {
    "emulator": [sys.executable, "-m", "refnet", "run"],
    "simulator": [sys.executable],
}
LAUNCHES = {
    "emulator": ("numba.cuda.dispatcher:_Kernel", "launch"),
    "simulator": ("numba.cuda.simulator.kernel:FakeCUDAKernel", "__call__"),
}
FINISHED = 7  # a worker's exit status when no test is left


def read(file):
    """The latest record of each test."""
    lines = file.read_text().splitlines() if file.exists() else []
    return {record["test"]: record for record in map(json.loads, lines)}


def write(file, **record):
    with file.open("a") as stream:
        print(json.dumps(record), file=stream)


def named(name, function):
    test = unittest.FunctionTestCase(function)
    test.id = lambda: name
    return test


def takes_arguments(function):
    return bool(inspect.signature(function).parameters)


def functions_of(module):
    """A few tests are plain functions, for pytest. One that takes arguments is a kernel."""
    for name, value in vars(module).items():
        if name.startswith("test_") and inspect.isfunction(value) and not takes_arguments(value):
            yield named(f"{module.__name__}.{name}", value)


def all_tests(match):
    def flatten(suite):
        for item in suite:
            yield from flatten(item) if isinstance(item, unittest.TestSuite) else [item]

    for package in PACKAGES:
        for module in pkgutil.iter_modules(import_module(package).__path__, f"{package}."):
            if ".test_" in module.name and re.search(match, module.name):
                try:
                    yield from flatten(unittest.defaultTestLoader.loadTestsFromName(module.name))
                    yield from functions_of(import_module(module.name))
                except (unittest.SkipTest, pytest.skip.Exception) as reason:
                    yield named(module.name, partial(unittest.TestCase().skipTest, str(reason)))


def watch_launches(executor, on_launch):
    path, name = LAUNCHES[executor]
    owner = pkgutil.resolve_name(path)
    launch = getattr(owner, name)
    setattr(owner, name, lambda *args: on_launch() or launch(*args))


def outcome_of(result):
    for outcome, cases in (
        ("failed", result.errors + result.failures),
        ("skipped", result.skipped),
        ("expected to fail", result.expectedFailures),
    ):
        if cases:
            return outcome, cases[0][1][-3000:]
    return "passed", ""


def work(executor, file, match, seconds):
    """Run the tests that have no record. One that runs out of time ends this process."""
    vars(np).setdefault("row_stack", np.vstack)  # numba-cuda needs it, and NumPy 2.5 has none
    done, launches = {name for name, r in read(file).items() if r["outcome"] != "to retry"}, []

    def on_launch():
        if not launches:
            write(file, test=name, outcome="timed out or crashed", launches=True, message="")
        launches.append(1)

    tests = [test for test in all_tests(match) if test.id() not in done]
    watch_launches(executor, on_launch)
    for test in tests:
        name, result, start = test.id(), unittest.TestResult(), time.process_time()
        launches.clear()
        write(file, test=name, outcome="timed out or crashed", launches=False, message="")
        signal.setitimer(signal.ITIMER_PROF, seconds)  # of CPU time
        signal.alarm(5 * seconds)  # for a test that only waits
        unittest.TestSuite([test]).run(result)
        outcome, message = outcome_of(result)
        record = {"launches": bool(launches), "seconds": round(time.process_time() - start, 1)}
        write(file, test=name, outcome=outcome, message=message, **record)
    sys.exit(FINISHED)


def run_worker(command, environment, log):
    """A test that runs out of time may leave processes behind, which are ended too."""
    worker = subprocess.Popen(command, env=environment, stdout=log, stderr=log, process_group=0)
    try:
        return worker.wait()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)


def measure(executor, folder, retry):
    file = folder / f"{executor}.jsonl"
    for record in read(file).values():
        if retry and record["outcome"] != "passed":
            write(file, **record | {"outcome": "to retry"})
    command = [*COMMANDS[executor], __file__, *sys.argv[1:], "--worker", executor]
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": str(int(executor == "simulator"))}
    with (folder / f"{executor}.log").open("a") as log:
        while True:
            before = read(file)
            if run_worker(command, environment, log) == FINISHED:
                return
            if read(file) == before:
                sys.exit(f"the tests do not start; see {log.name}")


def report(folder):
    results = {executor: read(folder / f"{executor}.jsonl") for executor in COMMANDS}
    emulated = results["emulator"]
    seen = {name for run in results.values() for name in run if run[name]["launches"]}
    counted = [name for name in emulated if name in seen or emulated[name]["outcome"] != "passed"]
    print(f"{len(emulated)} tests, of which {len(counted)} count as launching kernels")
    for executor, run in results.items():
        if run and counted:
            outcomes = Counter(
                run[name]["outcome"] if name in run else "not run" for name in counted
            )
            print(f"{executor}: {outcomes['passed'] / len(counted):.1%} pass; {dict(outcomes)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=COMMANDS)
    parser.add_argument("--match", default="", help="a pattern for the names of the test modules")
    parser.add_argument("--retry", action="store_true", help="run again what did not pass")
    parser.add_argument("--seconds", type=int, default=60, help="of CPU time for each test")
    parser.add_argument("--worker", choices=COMMANDS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        work(args.worker, args.folder / f"{args.worker}.jsonl", args.match, args.seconds)
    args.folder.mkdir(parents=True, exist_ok=True)
    for executor in [args.only] if args.only else COMMANDS:
        measure(executor, args.folder, args.retry)
    report(args.folder)


if __name__ == "__main__":
    main()
