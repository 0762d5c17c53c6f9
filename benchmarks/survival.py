"""Kill a run with SIGKILL at random moments, resume it each time, and compare it with an undisturbed one."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from common import TRANSEPT, parser, run, table

FLAGS = "-layers 1 -dModel 32 -dFf 64 -dropout 0.1 -batchSize 2048 -validBatches 1 -saveEvery 2 -logEvery 3"


def kill_once(command: list[str], folder: Path, rng: random.Random) -> bool | None:
    """Whether the kill fell inside a save; None if the run ended first. Every third kill waits for a save."""
    process = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    assert process.stderr
    with process:
        if not any("steps an epoch" in line for line in process.stderr):
            return None
        time.sleep(rng.uniform(0, 0.5))
        aim = rng.random() < 1 / 3
        while aim and process.poll() is None and not any(folder.glob(".*.partial")):
            time.sleep(0.0002)
        if process.poll() is not None:
            return None
        os.killpg(process.pid, signal.SIGKILL)
    return any(folder.glob(".*.partial"))


def trial(devices: list[str], kills: int, scratch: Path) -> list[object]:
    train = [*TRANSEPT, "train", "-devices", *devices]
    fresh, folder = [*train, *FLAGS.split(), "-maxSteps", str(12 * kills + 30)], scratch / "killed"
    run(*fresh, "-outDir", scratch / "undisturbed")
    rng, resume = random.Random(len(devices)), [*train, "-resume", str(folder)]
    outcomes = [kill_once(resume if kill else [*fresh, "-outDir", str(folder)], folder, rng) for kill in range(kills)]
    run(*resume)
    one, other = (
        torch.load(scratch / name / "last.chkpt", weights_only=True)["stateDict"] for name in ("undisturbed", "killed")
    )
    identical = all(torch.equal(one[name], other[name]) for name in one)
    return [len(devices), kills - outcomes.count(None), outcomes.count(True), "identical" if identical else "DIFFERENT"]


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--kills", type=int, default=30)
    flags.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    args, rows = flags.parse_args(), []
    for ranks in args.ranks:
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)  # where there is no data/, the corpus is the built-in sample
            rows.append(trial(["cpu"] * ranks, args.kills, Path(scratch)))
    table(["ranks", "kills", "during a save", "final weights"], rows)
    sys.exit(any(row[-1] != "identical" for row in rows))


if __name__ == "__main__":
    main()
