"""The docs stay true. Run as a script, this file rewrites docs/settings.md."""

import re
import shlex
import subprocess
import sys
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import pytest
from helpers import MICRO, ROOT, copy_pairs, flags, metrics, write_corpus

from transept import lm, mt
from transept.core.checkpoint.format import Checkpoint
from transept.core.settings import GROUPS, OPTIONS
from transept.core.settings.conventions import CONVENTIONS
from transept.core.settings.loading import presets
from transept.core.settings.options import camel, flag, show, shown_default

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROFILE_FLAGS = {"-steps", "-html", "-seconds", "-approximate", "-lines", "-grid"}  # of its subcommands
INTRODUCTION = """# Settings

These are the flags of `transept train`. Without the dash they are TOML keys, and in snake_case Python's keywords.
`-config` names a preset or a TOML file, and `-json` prints the run's summary.
The last column has the task, `mt` or `lm`, and the other settings that a flag needs. There, R marks what may change at
`-resume`, and F what `-initFrom` cannot change.

[`-modelType`](training.md#model-size) and [the GPU's check](gpu.md#the-check) choose some values, which a run's
`config.toml` records. A [time limit](training.md#automatic-model-size), a [student](distillation.md#the-student) and an
[imported model](fine-tuning.md#defaults) change more. For a size, a limit or `-lr`, 0 asks for the default.
"""
OF_CONVENTIONS = """## Conventions

These are the keys of `-conventions`, as in `-conventions rmsNorm=True gated=True`. An imported model has its own in its
[description](checkpoints.md#the-description), and a model that starts from another keeps that one's.
"""


def meaning_of(spec):
    choices = ", ".join(f"`{choice}`" for choice in spec.metadata["choices"])
    return spec.metadata["help"].replace("<", "&lt;") + f": {choices}" * bool(choices)


def settings_reference():
    lines = [INTRODUCTION]
    for group in GROUPS:
        lines += [f"## {group.__doc__}\n", "| flag | default | meaning | notes |", "| --- | --- | --- | --- |"]
        for spec in fields(group):
            rules = spec.metadata
            needs = [f"`{flag(name)} {'/'.join(map(show, some))}`" for name, some in rules["when"].items()]
            notes = ", ".join([*needs, *"R" * rules["adjustable"], *"F" * rules["fixed"]]).replace("-task ", "")
            lines.append(f"| `{flag(spec.name)}` | {shown_default(spec)} | {meaning_of(spec)} | {notes} |")
        lines.append("")
    lines += [OF_CONVENTIONS, "| key | default | meaning |", "| --- | --- | --- |"]
    lines += [f"| `{camel(name)}` | {spec.default} | {meaning_of(spec)} |" for name, spec in CONVENTIONS.items()]
    lines.append("")
    return "\n".join(lines)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    """The arguments of each of our commands in a page's examples, and the text piped into it."""
    for line in (line for block in blocks(page, "sh") for line in block.splitlines()):
        if found := re.search(r"(?:^|&& |\| |nsys profile )(?:transept |python train\.py)([^<>]*)", line):
            piped = re.match(r"echo '(.*?)'", line)
            yield ["train"] * ("train.py" in line) + shlex.split(found[1], comments=True), piped and piped[1]


def test_the_settings_reference_is_current():
    assert (ROOT / "docs/settings.md").read_text(encoding="utf-8") == settings_reference(), f"run {__file__}"


@pytest.mark.parametrize("task", ["mt", "lm"])
def test_a_plain_value_in_the_reference_is_what_a_run_gets(task):
    train, data = (mt.train, copy_pairs(60)) if task == "mt" else (lm.train, "to be or not to be. " * 999)
    got = Checkpoint.load(train(data, max_steps=1, valid_batches=1).folder).settings
    plain = {name for name in got.given - {"task"} if not OPTIONS[name].metadata["resolved"]}
    chosen = {name for name in plain if getattr(got, name) != OPTIONS[name].default}
    assert len(plain) > 40 and all(show(OPTIONS[name].default) == "auto" for name in chosen), chosen


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_every_flag_and_preset_that_the_docs_name_exists_and_every_preset_is_named():
    from transept.cli.main import COMMANDS

    parsers = [import_module(f"transept.cli.{name}").parser() for name in COMMANDS if name != "profile"]
    known = {name for parser in parsers for name in parser._option_string_actions} | PROFILE_FLAGS
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    named = {word for page in PAGES for words, _ in commands(page) for word in words if re.match(r"-[a-z]", word)}
    assert named and named | set(re.findall(r"`(-[a-z]\w*)", text)) <= known
    assert set(re.findall(r"-config ([a-z][\w-]+)", text)) <= set(presets())
    assert all(f"`{name}`" in text for name in presets())


@pytest.fixture
def follow(command):
    """Runs a page's commands as written, but on a minute memory and T5, and for a few steps. Returns their names."""
    from public_models import make, sentences

    units = "".join(
        f'<tu><tuv xml:lang="en"><seg>{en}</seg></tuv><tuv xml:lang="fr"><seg>{fr}</seg></tuv></tu>'
        for en, fr in zip(sentences(60), sentences(60, seed=1))
    )
    Path("memory.tmx").write_text(f'<tmx version="1.4"><body>{units}</body></tmx>', encoding="utf-8")
    make("t5", Path("google-t5/t5-small"))  # a folder comes before a name on the Hub

    def run(page):
        listed = list(commands(page))
        for words, piped in listed:
            if words[0] == "train":
                words += [] if "-initFrom" in words else flags(**MICRO)
                words += ["-profileWarmup", "1"] if "-profile" in words else ["-maxSteps", "3"]
                words += ["-validBatches", "1"]
            if piped:
                Path("piped.txt").write_text(piped)
                words += ["-input", "piped.txt"]
            status, out, err = command(*words)
            assert status == 0, (words, err)
            assert out.strip() or Path(words[words.index("-output") + 1]).exists(), words
        return {words[0] for words, _ in listed}

    return run


def test_the_readmes_commands_run(follow, monkeypatch):
    Path("manual.md").write_text("# The dog\n\nA cat opens `a file`.\n")
    Path("terms.tsv").write_text("dog\tchien\n")
    corpus = write_corpus("corpus", train=copy_pairs(60), valid=copy_pairs(9, seed=1), test=copy_pairs(9, seed=2))
    Path("play.txt").write_text("ROMEO: to be or not to be.\n" * 400)
    monkeypatch.setattr(
        "transept.core.text.datasets.fetch", lambda name, task: corpus if task == "mt" else Path("play.txt")
    )
    assert follow(ROOT / "README.md") >= {"train", "translate", "evaluate", "quantize", "export", "generate"}
    assert "chien" in Path("manual.fr.md").read_text(encoding="utf-8")


def test_the_tutorials_commands_run(follow):
    page = ROOT / "docs/tutorial.md"
    Path("guide.md").write_text(*blocks(page, "markdown"), encoding="utf-8")
    Path("terms.csv").write_text(*blocks(page, "csv"), encoding="utf-8")
    assert follow(page) == {"inspect", "import", "evaluate", "train", "quantize", "translate"}
    translated = Path("guide.fr.md").read_text(encoding="utf-8")
    assert all(part in translated for part in ("`open()`", "](https://docs.python.org/3/)", "il d'exécution"))


@pytest.mark.parametrize("name", ["python.md", "architecture.md"])
def test_the_python_examples_run(name):
    examples = blocks(ROOT / "docs" / name, "python")
    assert examples
    subprocess.run([sys.executable, "-c", "\n".join(examples)], check=True)
    assert len(list(Path("models").glob("*/best.chkpt"))) == len(examples)


def test_the_mlflow_callback_logs_a_run_and_its_resume_as_one(train_copy, monkeypatch):
    variables = {
        "TRACKING_URI": Path("store").absolute().as_uri(),
        "ALLOW_FILE_STORE": "true",
        "DISABLE_TELEMETRY": "true",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"MLFLOW_{name}", value)
    exec(next(block for block in blocks(ROOT / "docs/python.md", "py") if "mlflow" in block), example := {})
    folder = train_copy(callbacks=[example["MLflow"]()], log_every=2, max_steps=2).folder
    train_copy(callbacks=[callback := example["MLflow"]()], resume=str(folder), max_steps=4)
    client = example["mlflow"].MlflowClient()
    logged = [(metric.step, metric.value) for metric in client.get_metric_history(callback.run_id, "loss")]
    assert logged == [(r["step"], r["loss"]) for r in metrics(folder) if r["split"] == "train"] and len(logged) == 2
    assert client.get_run(callback.run_id).data.params["dModel"] == "16"


if __name__ == "__main__":
    (ROOT / "docs/settings.md").write_text(settings_reference(), encoding="utf-8")
