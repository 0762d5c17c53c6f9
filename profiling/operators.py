"""The operators that took most of a step, from torch.profiler."""

from typing import Any

SHOWN = 15


def top_operators(profiler: Any, on_gpu: bool) -> list[dict[str, Any]]:
    """By their own time: on a GPU, that of the kernels that they launched."""
    operators = [
        (event.key, event.count, (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e6)
        for event in profiler.key_averages()
        if event.device_type.name == "CPU" and not event.is_user_annotation
    ]
    total = sum(seconds for *_, seconds in operators) or 1.0
    ranked = sorted(operators, key=lambda operator: -operator[2])[:SHOWN]
    return [
        {"name": name, "calls": calls, "seconds": seconds, "share": seconds / total} for name, calls, seconds in ranked
    ]
