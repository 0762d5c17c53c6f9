"""Each train mode's speed and saved activations against fp32, on the `tiny` shape."""

from typing import Any

from common import in_turns, parser, table
from steps import next_steps, stepper

from transept.core.training.step import Stepper
from transept.profiling.memory import MemoryTracker

MODES: dict[str, dict[str, Any]] = {
    "none": {},
    "automp": {"train_mode": "automp"},
    "automp -ampDtype storage": {"train_mode": "automp", "amp_dtype": "storage"},
    "manmp": {"train_mode": "manmp"},
    "manmp -weightBits 8": {"train_mode": "manmp", "weight_bits": 8},
}


def saved_bytes(driven: Stepper) -> int:
    """What is still held when the forward pass ends."""
    batch, optimizers = driven.task.batches.read(None, 1)[0].batches[0], driven.optimizers
    with MemoryTracker(optimizers.parameters, optimizers.tensors, str) as tracker, driven.precision.forward():
        hidden = driven.task.forward(driven.model, batch, [])
    del hidden
    return tracker.held("activations")


def main() -> None:
    args = parser(__doc__, "Multi30k's folder").parse_args()
    steppers = {
        name: stepper(datapath=args.data, model_type="tiny", vocab_size=8000, **mode) for name, mode in MODES.items()
    }
    seconds = in_turns({name: next_steps(driven, 4) for name, driven in steppers.items()}, rounds=12)
    held = {name: saved_bytes(driven) for name, driven in steppers.items()}
    rows = (
        [
            f"`{name}`",
            steppers[name].precision.kind,
            f"{seconds['none'] / seconds[name]:.2f}",
            f"{held[name] / held['none']:.2f}",
        ]
        for name in MODES
    )
    table(["`-trainMode`", "arithmetic", "speed", "saved activations"], rows)


if __name__ == "__main__":
    main()
