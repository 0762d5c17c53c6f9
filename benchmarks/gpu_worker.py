"""Times one training configuration for gpu.py, in a process of its own, and prints one JSON object.

It drives the step of whichever checkout is first on PYTHONPATH, so that an older release can be timed the same way.
"""

import itertools
import json
import sys
import time
from typing import Any

import torch
from torch.autograd import DeviceType

WARMUP_STEPS = 100  # enough to meet the rarer shape three times, and so to capture it
PROFILED_STEPS = 10


def product_flops(model: torch.nn.Module, source_share: float) -> float:
    """Of the linear layers, forward and backward, for one real target token and its share of real source tokens."""
    reads_source = ("encoder.", "cross_attention.key_value")
    layers = ((name, module) for name, module in model.named_modules() if isinstance(module, torch.nn.Linear))
    return sum(
        6 * m.weight.numel() * (source_share if any(p in name for p in reads_source) else 1) for name, m in layers
    )


def measure(tree: str, settings: dict[str, Any], steps: int) -> dict[str, float]:
    sys.path.insert(0, f"{tree}/benchmarks")
    from steps import stepper

    driven: Any = stepper(**settings)
    numbers, gpu = itertools.count(), settings["device"] != "cpu"

    def take(count: int) -> tuple[int, float]:
        start = time.perf_counter()
        tokens = sum(driven.step(number, 0.1)[0].tokens for number in itertools.islice(numbers, count))
        if gpu:
            torch.cuda.synchronize()
        return tokens, time.perf_counter() - start

    take(1)
    results = {"firstStepAt": time.time()}
    take(min(WARMUP_STEPS, steps))
    tokens, seconds = take(steps)
    results["tokensPerSecond"] = tokens / seconds
    if driven.task.settings.task == "mt":
        pairs = driven.task.train[0] if isinstance(driven.task.train, list) else driven.task.train  # older releases
        source, target = (int((side.lengths + 1).sum()) for side in (pairs.source, pairs.target))
        results["flopsPerSecond"] = product_flops(driven.model, source / target) * tokens / seconds
    if gpu:
        results["peakBytes"] = torch.cuda.max_memory_reserved()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            take(PROFILED_STEPS)
        if busy := [event.time_range for event in profiler.events() if event.device_type == DeviceType.CUDA]:
            window = max(interval.end for interval in busy) - min(interval.start for interval in busy)
            results["busyShare"] = sum(interval.elapsed_us() for interval in busy) / window
    return results


if __name__ == "__main__":
    print(json.dumps(measure(*json.loads(sys.argv[1]))))
