import errno
import json
import os
import subprocess
import tomllib
from pathlib import Path

import pytest
from helpers import MICRO, copy_pairs, flags, metrics, write_corpus

from transept.core.checkpoint.run_folder import claim_folder, read_metrics, refuse_restart
from transept.core.errors import UserError
from transept.core.runtime.log import shell_word


def test_only_a_run_that_never_saved_may_start_again():
    Path("config.toml").touch()
    refuse_restart(Path())
    for name, message in {
        "summary.json": "holds no last",
        "step000000002.chkpt": "-initFrom step",
        "best.chkpt": "-initFrom best",
    }.items():
        Path(name).touch()
        with pytest.raises(UserError, match=message):
            refuse_restart(Path())


def test_resuming_without_the_last_checkpoint_leaves_the_best_alone(train_copy):
    folder = train_copy(out_dir="run").folder
    (folder / "last.chkpt").unlink()
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(UserError, match="-initFrom run/best.chkpt"):
        train_copy(resume="run")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_metrics_cut_in_mid_line_lose_only_that_line(train_copy):
    file = train_copy(out_dir="run", log_every=1, max_steps=3).folder / "metrics.jsonl"
    whole = metrics("run")
    file.write_bytes(file.read_bytes()[:-20])
    assert metrics("run") == whole[:-1]
    train_copy(resume="run", max_steps=4)
    records = [json.loads(line) for line in file.read_text().splitlines()]
    assert records == read_metrics(Path("run")) and [r["step"] for r in records] == [1, 2, 3, 4, 4]


def test_folders_named_in_latin_1(command):
    data, run, copy = (os.fsdecode(name) for name in (b"donn\xe9es", b"mod\xe8le", b"r\xe9plique"))
    write_corpus(data, train=copy_pairs(60), valid=copy_pairs(9, seed=1))
    options = flags(**MICRO, tokenizer="space", max_steps=2)
    assert "TensorBoard needs" in command("train", *options, "-datapath", data, "-outDir", run + "2", "-tensorboard")[2]
    status, out, err = command("train", *options, "-datapath", data, "-outDir", run, "-json")
    assert status == 0, err
    assert json.loads(out)["folder"] == json.loads(Path(run, "summary.json").read_bytes())["folder"] == run
    assert command("train", "-resume", run, "-maxSteps", 3)[0] == command("evaluate", "-trainedModel", run)[0] == 0
    assert command("train", "-initFrom", run, "-maxSteps", 1, "-outDir", copy)[0] == 0
    assert tomllib.loads(Path(copy, "config.toml").read_text(encoding="utf-8"))["initFrom"] == "mod\\xe8le"
    assert command("train", "-config", Path(copy, "config.toml"))[0] == 0


@pytest.mark.parametrize("name", [b"plain", b"it's $mine", b"\xe9t\xe9 1", b"caf\xe9"])
def test_a_suggested_command_names_the_very_file(name):
    assert subprocess.check_output(["bash", "-c", f"printf %s {shell_word(os.fsdecode(name))}"]) == name


def test_a_run_goes_on_where_the_file_system_has_no_locks(train_copy, monkeypatch, capfd):
    def flock(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    assert train_copy(max_steps=1).summary["steps"] == 1 and "has no locks" in capfd.readouterr().err


def test_a_run_clears_only_its_own_unfinished_files():
    for name in (".last.chkpt.7.partial", ".translations.txt.8.partial"):
        Path(name).touch()
    with claim_folder("", "."):
        assert [path.name for path in Path().glob(".*.partial")] == [".translations.txt.8.partial"]
