"""Mixed precision: which 16-bit form is fast on a device, and the loss scale that fp16 needs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from transept.core.attention.kernels import steady_kernels
from transept.core.runtime.machine import computes_in
from transept.core.settings import Settings

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_DESCRIPTIONS = {
    "fp32": "fp32",
    "bf16": "bf16 autocast",
    "fp16": "fp16 autocast with dynamic loss scaling",
    "storage": "fp32 arithmetic, with saved activations kept in bf16",
}


class Precision:
    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.device, self.kind = device, "fp32"
        if settings.amp_dtype != "auto":
            self.kind = settings.amp_dtype
        elif settings.train_mode == "automp":
            older = "fp16" if device.type == "cuda" else "storage"
            self.kind = "bf16" if computes_in(torch.bfloat16, device) else older

    def __str__(self) -> str:
        emulated = self.kind in DTYPES and not computes_in(DTYPES[self.kind], self.device)
        return _DESCRIPTIONS[self.kind] + (", which this device only emulates, slowly" if emulated else "")

    def kernels(self) -> AbstractContextManager[None]:
        """Pins the attention kernels. The backward pass needs it too: a recomputed layer must meet the same ones."""
        return steady_kernels() if self.device.type == "cuda" else nullcontext()

    @contextmanager
    def forward(self) -> Iterator[None]:
        """The context of the forward pass and the loss."""
        with ExitStack() as stack:
            stack.enter_context(self.kernels())
            if self.kind in DTYPES:
                stack.enter_context(torch.autocast(self.device.type, DTYPES[self.kind]))
            # On a CPU, autocast leaves the norms and short attention in fp32, and their activations with them.
            if self.kind == "storage" or (self.kind == "bf16" and self.device.type == "cpu"):
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_narrow, _widen))
            yield


def _narrow(saved: Tensor) -> tuple[Tensor, torch.dtype]:
    """Activations go to bf16. Weights are held anyway, and statistics such as a log-sum-exp must stay exact."""
    origin = saved if saved._base is None else saved._base
    if saved.dtype != torch.float32 or origin.grad_fn is None:
        return saved.detach(), saved.dtype
    if "narrowed" not in saved.__dict__:  # two operators often save the same tensor
        saved.__dict__["narrowed"] = saved.detach().bfloat16()
    return saved.__dict__["narrowed"], saved.dtype


def _widen(packed: tuple[Tensor, torch.dtype]) -> Tensor:
    return packed[0].to(packed[1])


@dataclass
class LossScale:
    """Halved on an overflow, down to a floor of 1, and doubled after 1,000 clean steps."""

    value: float = 2.0**16
    clean_steps: int = 0
    halvings: int = 0  # in the step under way

    def retry(self, finite: bool) -> bool:
        """Take note of an attempt at a step, and say whether to make another."""
        if not finite and self.value > 1:
            self.value, self.clean_steps, self.halvings = self.value / 2, 0, self.halvings + 1
            return True
        if not finite:  # bad at any scale, so the scale was not to blame
            self.value *= 2**self.halvings
        self.halvings, self.clean_steps = 0, self.clean_steps + finite
        if self.clean_steps == 1000:
            self.value, self.clean_steps = min(2 * self.value, 2.0**24), 0
        return False
