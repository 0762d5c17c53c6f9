import csv
import json
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from helpers import MICRO, ROOT, flags, stepper_for
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from transept import lm
from transept.mt.data.batching import PaddedStream
from transept.profiling import nsys
from transept.profiling.errors import TraceError
from transept.profiling.flops import flop_counter
from transept.profiling.memory import MemoryTracker
from transept.profiling.ranges import PHASES, group_name
from transept.profiling.reports import as_html, as_text, open_report
from transept.profiling.tables import walk

SMALL = flags(**MICRO, valid_batches=1)


def by_name(report):
    return {row["name"]: row for row in report["ranges"]}


@pytest.mark.parametrize(
    ("name", "group"),
    [("Batch: 17", "Batch"), ("Copy 3", "Copy"), ("Step 1 to 9", "Step N to N"), ("layers.0", "layers.0"), ("7", "7")],
)
def test_numbered_ranges_are_grouped(name, group):
    assert group_name(name) == group


@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"reversible": True}], ids=str)
def test_a_profile_has_the_tree_the_memory_the_operators_and_a_trace(options, train_copy, device):
    run = train_copy(profile=3, profile_warmup=2, profile_layers=True, devices=str(device), **options)
    report = open_report(run.folder)
    depths = {node["name"]: depth for depth, node in walk(report["trees"][0])}
    assert [depths[name] for name in ("Fit", "EPOCH", "Train", "VAL EPOCH", "Batch", *PHASES)] == [
        0,
        1,
        2,
        2,
        3,
        4,
        4,
        4,
        4,
        4,
    ]
    assert depths["decoder.layers.0.cross_attention backward"] == depths["decoder.layers.0 backward"] + 1 == 6
    assert by_name(report)["Batch"]["calls"] == by_name(report)["Data"]["calls"] == 3
    assert (
        report["memory"]["largest"]["parameters"]
        == report["memory"]["largest"]["gradients"]
        == 4 * run.summary["parameters"]
    )
    assert report["operators"][0]["seconds"] > 0 and report["flopsPerSecond"] > 0
    assert "Forward pass" in {
        event.get("name") for event in json.loads((run.folder / "trace.json").read_text())["traceEvents"]
    }
    assert "<svg" in (run.folder / "profile.html").read_text()


def test_a_language_model_and_an_ordinary_run_have_reports_too(translation_run):
    run = lm.train(**MICRO, attention="adaptive", context=16, profile=2, train_mode="manmp")
    assert open_report(run.folder)["tokens"] == 2 * 96
    assert by_name(open_report(translation_run.folder))["Batch"]["calls"] == translation_run.summary["steps"]


def test_a_slowdown_planted_in_data_loading_is_the_top_finding(train_copy, monkeypatch):
    load = PaddedStream.work
    monkeypatch.setattr(PaddedStream, "work", lambda *arguments: time.sleep(0.1) or load(*arguments))
    report = open_report(train_copy(profile=4, profile_warmup=1).folder)
    assert report["findings"][0]["finding"].startswith("Data loading")
    assert sum(report["phases"].values()) > 0.95 * report["stepSeconds"]


def test_the_memory_curve_of_known_sizes(device):
    weight = torch.nn.Parameter(torch.ones(1000, device=device))
    state, direction = torch.zeros(500, device=device), torch.ones(1000, device=device)
    with MemoryTracker([weight], lambda: [state], lambda: "phase") as tracker:
        scratch = torch.ones(10_000, device=device)
        scratch[:5].add_(1)
        del scratch
        (weight * 2).backward(direction)
    memory = tracker.curve()
    assert memory["atPeak"] == {"parameters": 4000, "optimizer": 2000, "gradients": 0, "activations": 40_000}
    assert memory["curve"]["activations"][:4] == [0, 40_000, 0, 4000]
    assert [levels[-1] for levels in memory["curve"].values()] == [4000, 2000, 4000, 0]


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_the_flop_count_agrees_with_pytorchs(dropout, device):
    pairs = [("a b " * 40, "A B " * 50)] * 4  # long enough for the fused kernel
    stepper = stepper_for(device, pairs, dropout=dropout, batch_size=512)
    with flop_counter() as ours:
        stepper.step(0, 0.0)
    stepper.precision.kernels = lambda: sdpa_kernel(SDPBackend.MATH)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), FlopCounterMode(display=False) as theirs:
        stepper.step(0, 0.0)
    assert ours.get_total_flops() == pytest.approx(theirs.get_total_flops(), rel=0.05)


def write_trace(ranges, kernels=()):
    """ranges: (process, thread, start, end, name); kernels: (process, thread, launch, correlation, start, end)"""
    with closing(sqlite3.connect("trace.sqlite")) as database, database:
        tables = {
            "StringIds(id, value)": [(1, "gemm")],
            "NVTX_EVENTS(globalTid, start, end, text, textId, eventType)": [
                ((p << 24) + t, *rest, None, 59) for p, t, *rest in ranges
            ],
            "CUPTI_ACTIVITY_KIND_RUNTIME(globalTid, start, correlationId)": [
                ((p << 24) + t, at, c) for p, t, at, c, _, _ in kernels
            ],
            "CUPTI_ACTIVITY_KIND_KERNEL(globalPid, correlationId, start, end, deviceId, shortName)": [
                (p << 24, *k[2:], p, 1) for p, *k in kernels
            ],
        }
        for table, rows in tables.items():
            if rows:
                database.execute(f"CREATE TABLE {table}")
                database.executemany(
                    f"INSERT INTO {table.partition('(')[0]} VALUES ({', '.join('?' * len(rows[0]))})", rows
                )
    return open_report("trace.sqlite")


def test_kernels_belong_to_the_range_that_launched_them():
    ranges = [
        (1, 1, 0, 100, "Step: 1"),
        (1, 1, 10, 30, "Forward"),
        (1, 1, 40, 90, "Backward"),
        (1, 2, 50, 60, "Layer"),
        (2, 1, 0, None, "Step: 2"),
    ]
    kernels = [(1, 1, 20, 7, 200, 203), (1, 2, 55, 8, 210, 215), (1, 2, 70, 9, 212, 220), (2, 1, 20, 7, 300, 400)]
    report = write_trace(ranges, kernels)
    totals = {
        name: [round(1e9 * r[key]) for key in ("seconds", "selfSeconds", "kernelSeconds")]
        for name, r in by_name(report).items()
    }
    assert totals == {"Step": [500, 430, 116], "Forward": [20, 20, 3], "Backward": [50, 50, 13], "Layer": [10, 10, 5]}
    assert [(d["process"], d["kernelCount"], d["idleShare"]) for d in report["devices"]] == [
        (1, 3, pytest.approx(0.35)),
        (2, 1, 0),
    ]


def test_peer_threads_keep_their_own_kernels():
    report = write_trace([(1, 1, 0, 100, "Work"), (1, 2, 10, 90, "Work")], [(1, 1, 50, 1, 0, 3), (1, 2, 50, 2, 5, 9)])
    assert by_name(report)["Work"]["kernelCount"] == 2


def test_a_helper_thread_may_repeat_an_inner_name():
    """As autograd's thread does when it recomputes a layer."""
    ranges = [(1, 1, 0, 100, "Step"), (1, 1, 5, 9, "Layer"), (1, 1, 40, 90, "Backward"), (1, 2, 50, 60, "Layer")]
    report = write_trace(ranges, [(1, 2, 55, 1, 0, 3), (1, 2, 70, 2, 5, 9)])
    assert [by_name(report)[name]["kernelCount"] for name in ("Step", "Backward", "Layer")] == [2, 2, 1]


def test_range_names_stay_text():
    name = "<script>alert(1)</script> & \x1b[2J"
    report, tags, texts = write_trace([(1, 1, 0, 5, name)]), [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(as_html(report))
    assert "script" not in tags and name.replace("\x1b", "\\x1b") in texts and "\x1b" not in as_text(report)


def test_the_real_gpu_trace(real_data, command):
    report = json.loads(command("profile", "report", real_data / "nsys/t4-power-iteration.sqlite", "-json")[1])
    assert (report["kernelCount"], round(report["kernelSeconds"] * 1e9)) == (3689, 1_131_742_684)
    assert (by_name(report)["Loop"]["kernelCount"], round(by_name(report)["Loop"]["kernelSeconds"] * 1e9)) == (
        3677,
        1_129_090_520,
    )
    assert sum(row["calls"] for row in report["ranges"]) == 786 and sum(row["calls"] for row in report["copies"]) == 89


def test_files_that_are_no_traces_get_a_clear_error(command):
    write_trace([(1, 1, i, i + 1, "x") for i in range(2000)])
    Path("cut.sqlite").write_bytes(Path("trace.sqlite").read_bytes()[:9000])
    Path("notes.txt").write_text("hello")
    Path("profile.json").write_text('{"trees": [[{}]]}')
    with closing(sqlite3.connect("other.db")) as database:
        database.execute("CREATE TABLE people(name)")
    for name, cause in {
        "cut.sqlite": "damaged",
        "notes.txt": "is not a run's",
        "other.db": "not an Nsight",
        "gone": "Cannot read",
        ".": "damaged",
    }.items():
        status, _, err = command("profile", "report", name)
        assert status == 2 and cause in err


def test_a_missing_nsys_says_how_to_get_it(monkeypatch, command):
    monkeypatch.delenv("TRANSEPT_NSYS", raising=False)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(nsys, "_PLACES", ())
    status, _, err = command("profile", "nsys")
    assert status == 2 and "conda install" in err


@pytest.fixture
def real_nsys():
    try:
        return nsys.find_nsys()
    except TraceError:
        pytest.skip("Nsight Systems is not installed")


def test_plain_nsys_sees_nested_ranges_and_its_stats_agree_with_ours(real_nsys):
    train = [sys.executable, ROOT / "train.py", "-trainMode", "automp", *SMALL, "-maxSteps", "4"]
    subprocess.run([real_nsys, "profile", "-o", "plain", *train], check=True, capture_output=True)
    subprocess.run(
        [real_nsys, "stats", "-r", "nvtx_sum", "-f", "csv", "-o", "stats", "plain.nsys-rep"],
        check=True,
        capture_output=True,
    )
    theirs = {}
    for row in csv.DictReader(Path("stats_nvtx_sum.csv").read_text().splitlines()):
        name = group_name(row["Range"].removeprefix(":"))
        theirs[name] = theirs.get(name, 0) + int(row["Total Time (ns)"]) / 1e9
    ours = by_name(open_report("plain.nsys-rep"))
    assert {name: row["seconds"] for name, row in ours.items()} == pytest.approx(theirs, rel=0.01)
    assert ours["Batch"]["seconds"] - ours["Batch"]["selfSeconds"] == pytest.approx(
        sum(ours[phase]["seconds"] for phase in PHASES)
    )


def test_profile_nsys_captures_only_the_steps_after_the_warm_up(real_nsys, command):
    status, out, err = command("profile", "nsys", "-steps", 3, "-json", "--", *SMALL)
    assert status == 0, err
    ranges = by_name(json.loads(out))
    assert ranges["Batch"]["calls"] == ranges["Forward pass"]["calls"] == 3 and "Warm-up step" not in ranges
    Path("bad.nsys-rep").write_bytes(Path("models/model1/trace.nsys-rep").read_bytes()[:500])
    assert "nsys cannot read" in command("profile", "report", "bad.nsys-rep")[2]


def test_compare_gives_a_row_to_each_variant_even_out_of_memory(command):
    status, out, _ = command(
        "profile", "compare", "trainMode=manmp", "dModel=65536 dFf=1048576 layers=9", "-steps", 2, "-json", "--", *SMALL
    )
    fits, huge = json.loads(out)["variants"]
    assert status == 0 and huge["failure"] == "out of memory"
    assert set(fits["phases"]) == set(PHASES) and fits["loss"] > 0 and fits["memory"]["peakBytes"] > 0
    assert Path("models/compare1/compare.png").stat().st_size
