"""One training step: data, forward pass, loss, backward pass and update."""

import math
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from transept.core.errors import TrainingFailed
from transept.core.nn.step_hooks import StepAware
from transept.core.optim.loss_scale import LossScale
from transept.core.optim.optimizers import Optimizers
from transept.core.runtime.log import log
from transept.core.runtime.ranks import share_of
from transept.core.training.all_reduce import GradientReducer
from transept.core.training.loader import Loader
from transept.core.training.precision import DTYPES, Precision
from transept.core.training.task import Batch, Memory, Model, Task, Work
from transept.profiling.ranges import span

OUT_OF_MEMORY = "Lower -batchSize or the length of sequences, or try -recompute or -trainMode automp."


@dataclass(frozen=True)
class StepConfig:
    seed: int
    label_smoothing: float
    batch_split: int
    reduce_dtype: str


class Stepper:
    """Takes steps. Their results stay on the device, so an ordinary step never waits for a GPU."""

    def __init__(
        self, task: Task, model: Model, optimizers: Optimizers, precision: Precision, config: StepConfig
    ) -> None:
        self.task, self.model, self.optimizers, self.precision, self.config = task, model, optimizers, precision, config
        self.ranks, self.split = task.ranks, config.batch_split
        self.loader = Loader(task.batches, self.ranks.device)
        self.loss_scale = LossScale() if precision.kind == "fp16" else None
        self.memory: Memory = []  # of this rank's rows
        dtype = DTYPES.get(config.reduce_dtype, torch.float32)
        self.reducer = GradientReducer(model, dtype) if self.ranks.size > 1 else None
        self._hooks = [module for module in model.modules() if isinstance(module, StepAware)]

    def step(self, number: int, lr_scale: float) -> tuple[Work, Tensor, Tensor]:
        """Take step `number`, from 0. Returns its work, this rank's summed loss, and the gradient's norm."""
        for module in self._hooks:
            module.start_step(number)
        while True:
            with span("Data"):
                work, following = self.loader.load(self.split)
                self.optimizers.zero_grad()
                self._seed(number, self.ranks.rank)
            try:
                loss, memories = self._gradients(work, [] if work.resets_memory else self.memory)
            except torch.OutOfMemoryError:
                self._split_further(work)
                continue
            with span("Optimizer step"):
                norm = self.optimizers.clip(self.loss_scale.value if self.loss_scale else 1)
                if self.loss_scale and self.loss_scale.retry(math.isfinite(norm)):
                    continue  # the same batch again; every rank sees the same norm, so all retry
                self._update(number, lr_scale, norm)
                self.memory.clear()  # first, as it can be gigabytes
                self.memory += [torch.cat(parts) if len(parts) > 1 else parts[0] for parts in zip(*memories)]
                self.loader.state = following
                return work, loss, norm

    def _split_further(self, work: Work) -> None:
        if (self.reducer and self.reducer.started) or len(work.batches) < self.split:
            raise TrainingFailed(f"Out of memory with -batchSplit {self.split}. {OUT_OF_MEMORY}") from None
        self.split *= 2
        log.warning(f"Out of memory. Trying the step again with -batchSplit {self.split}.")

    def _gradients(self, work: Work, memory: Memory) -> tuple[Tensor, list[Memory]]:
        """Accumulates the micro-batches' gradients. Returns their summed loss, and each one's new memory."""
        shares = [layer.split([batch.rows for batch in work.batches]) for layer in memory]
        losses, memories = zip(
            *(
                self._accumulate(batch, [layer[i] for layer in shares], work.tokens, batch is work.batches[-1])
                for i, batch in enumerate(work.batches)
            )
        )
        return sum(losses[1:], losses[0]), list(memories)

    def _accumulate(self, batch: Batch, memory: Memory, tokens: int, last: bool) -> tuple[Tensor, Memory]:
        with span("Forward pass"), self.precision.forward():
            hidden, memory = self.task.forward(self.model, batch, memory)
        with span("Loss compute"), self.precision.forward():
            loss = self.model.output.loss(batch.pick(hidden), batch.targets, self.config.label_smoothing)
            extras = (module.extra_loss() for module in self._hooks if last)
            # The ranks' gradients are summed, and every rank adds the extra terms.
            objective = sum((extra / self.ranks.size for extra in extras if extra is not None), loss / tokens)
        reducing = self.reducer.reducing() if self.reducer and last else nullcontext()
        with span("Backward pass"), self.precision.kernels(), reducing:
            (objective * self.loss_scale.value if self.loss_scale else objective).backward()
        return loss.detach(), memory

    def _update(self, number: int, lr_scale: float, norm: Tensor) -> None:
        if self.optimizers.rounds_randomly:
            self._seed(number, self.ranks.size)  # every rank must round alike
        if not norm.is_cpu and self.optimizers.skips_on_device:
            self.optimizers.step(lr_scale, skip=~norm.isfinite())
        elif math.isfinite(norm):
            self.optimizers.step(lr_scale)
        for module in self._hooks:
            module.finish_step()

    def _seed(self, number: int, stream: int) -> None:
        """A step's randomness follows from its number, so there is no generator state to save."""
        seed = hash((self.config.seed, number, stream)) % (1 << 63)
        torch.default_generator.manual_seed(seed)
        if self.ranks.device.type == "cuda":
            torch.cuda.default_generators[self.ranks.device.index].manual_seed(seed)

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call it."""
        memories = self.ranks.gather([layer.cpu() for layer in self.memory])
        return {
            "optimizer": self.optimizers.state_dict(),
            "lossScale": asdict(self.loss_scale) if self.loss_scale else None,
            "splits": self.ranks.gather(self.split),
            "stream": self.loader.state,
            "task": {"memory": [torch.cat(parts) for parts in zip(*memories)]},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        ranks = self.ranks
        self.optimizers.load_state_dict(state["optimizer"])
        if self.loss_scale and state["lossScale"]:
            self.loss_scale = LossScale(**state["lossScale"])
        if len(state["splits"]) == ranks.size:
            self.split = state["splits"][ranks.rank]
        self.loader.state = state.get("stream", state["progress"]["step"])  # where it is absent, it is the step
        memory = state["task"].get("memory", [])
        self.memory = [layer[share_of(len(layer), ranks.rank, ranks.size)].to(ranks.device) for layer in memory]
