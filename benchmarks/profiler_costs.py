"""What profiling itself costs: a range with no profiler attached, and reading a trace of a million events."""

import sqlite3
import tempfile
import time
import timeit
from contextlib import closing
from pathlib import Path

from common import table

from transept.profiling.ranges import PHASES, Timers, listening, span
from transept.profiling.reports import open_report

LAUNCHES = 333_334  # each is a range, a launch and a kernel


def step_ranges() -> None:
    with span("Batch: 7"):
        for phase in PHASES:
            with span(phase):
                pass


def write_trace(path: Path) -> None:
    process, numbers = 1 << 24, range(LAUNCHES)
    tables = {
        "StringIds(id, value)": "(?, 'kernel')",
        "NVTX_EVENTS(globalTid, start, end, text, textId, eventType)": (
            f"({process}, 10 * ?1, 10 * ?1 + 9, 'Step: ' || ?1, NULL, 59)"
        ),
        "CUPTI_ACTIVITY_KIND_RUNTIME(globalTid, start, correlationId)": f"({process}, 10 * ?1 + 1, ?1)",
        "CUPTI_ACTIVITY_KIND_KERNEL(globalPid, correlationId, start, end, deviceId, shortName)": (
            f"({process}, ?1, 10 * ?1 + 2, 10 * ?1 + 7, 0, ?1 % 50)"
        ),
    }
    with closing(sqlite3.connect(path)) as database, database:
        for name, row in tables.items():
            database.execute(f"CREATE TABLE {name}")
            rows = numbers[:50] if name.startswith("StringIds") else numbers
            database.executemany(f"INSERT INTO {name.partition('(')[0]} VALUES {row}", zip(rows))


def main() -> None:
    with listening(Timers()):
        ranges = min(timeit.repeat(step_ranges, number=1000)) / 1000
    with tempfile.TemporaryDirectory() as scratch:
        write_trace(Path(scratch) / "trace.sqlite")
        start = time.perf_counter()
        assert open_report(Path(scratch) / "trace.sqlite")["kernelCount"] == LAUNCHES
        reading = time.perf_counter() - start
    table(["a step's six ranges", "a report on a million events"], [[f"{ranges * 1e6:.0f} µs", f"{reading:.1f} s"]])


if __name__ == "__main__":
    main()
