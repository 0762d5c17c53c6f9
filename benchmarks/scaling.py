"""Costs that should not grow: with the span's limit, with the vocabulary, and with a reversible model's depth."""

from typing import Any

from common import in_turns, parser, table
from steps import generated_words, next_steps, stepper

from transept.profiling.memory import MemoryTracker


def span_limit() -> None:
    shape: dict[str, Any] = {"task": "lm", "model_type": "tiny", "attention": "adaptive", "context": 256, "dropout": 0}
    # A rate of zero holds every span at 127 tokens: 95, and the ramp.
    contenders = {
        f"{limit:,}": next_steps(stepper(**shape, span_limit=limit, span_init=95 / limit), 3, 0)
        for limit in (256, 8192)
    }
    seconds = in_turns(contenders, rounds=6)
    table(
        ["`-spanLimit`", "ms a step", "ratio"],
        ([n, f"{1000 * t / 3:.0f}", f"{t / seconds['256']:.2f}"] for n, t in seconds.items()),
    )


def vocabulary() -> None:
    text = generated_words(260_000, 2_000_000)
    shape: dict[str, Any] = {"task": "lm", "model_type": "tiny", "tokenizer": "space"}
    outputs: dict[str, Any] = {"full": {}, "`-cutoffs 20000 40000 200000`": {"cutoffs": (20_000, 40_000, 200_000)}}
    outputs["the same, `-divVal 2`"] = {"cutoffs": (20_000, 40_000, 200_000), "div_val": 2}
    outputs["`-sampledSoftmax 4096`"] = {"sampled_softmax": 4096}
    seconds = in_turns(
        {name: next_steps(stepper(text=text, **shape, **output), 1) for name, output in outputs.items()}, rounds=4
    )
    table(
        ["softmax over 260,000 words", "seconds a step", "times as fast"],
        ([n, f"{t:.2f}", f"{seconds['full'] / t:.1f}"] for n, t in seconds.items()),
    )


def depth() -> None:
    peaks = {}
    for layers in (6, 24):
        driven = stepper("reformer-2-rounds", layers=layers)
        with MemoryTracker(driven.optimizers.parameters, driven.optimizers.tensors, str) as tracker:
            driven.step(0, 0.1)
        peaks[layers] = tracker.curve()["largest"]["activations"]
    table(
        ["`reformer-2-rounds` layers", "activation MiB", "ratio"],
        ([n, f"{b / 2**20:.0f}", f"{b / peaks[6]:.2f}"] for n, b in peaks.items()),
    )


if __name__ == "__main__":
    cases = {case.__name__: case for case in (span_limit, vocabulary, depth)}
    flags = parser(__doc__)
    flags.add_argument("--only", choices=cases)
    only = flags.parse_args().only
    for name in [only] if only else cases:
        cases[name]()
