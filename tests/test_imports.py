import ast
import subprocess
import sys

import pytest
from helpers import ROOT

BELOW = {
    "cli": {"mt", "lm", "core", "profiling"},
    "mt": {"core", "profiling"},
    "lm": {"core", "profiling"},
    "core": {"profiling"},
    "profiling": set(),
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (name.split(".")[1] for a in node.names if (name := start + a.name).startswith("transept."))


@pytest.mark.parametrize("folder", BELOW)
def test_imports_point_down(folder):
    found = {(path.name, other) for path in (ROOT / folder).rglob("*.py") for other in imported(path)}
    assert found and not {(name, other) for name, other in found if other not in BELOW[folder] | {folder}}


def test_importing_changes_no_global_state():
    code = """
import logging, os, random, signal, warnings, numpy, sentencepiece, torch, tqdm
def state():
    return (dict(os.environ), torch.get_rng_state().tolist(), random.getstate(), torch.get_num_threads(),
            torch.is_grad_enabled(), torch.get_default_dtype(), signal.getsignal(signal.SIGINT),
            list(logging.root.handlers), logging.root.level, list(warnings.filters))
before = state()
import transept.mt, transept.lm, transept.cli.main, transept.profiling.reports
assert state() == before
"""
    subprocess.run([sys.executable, "-c", code], check=True)
