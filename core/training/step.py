"""One training step: data, forward pass, loss, backward pass and update."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from transept.core.errors import TrainingFailed
from transept.core.nn.step_hooks import StepAware
from transept.core.optim.optimizers import Optimizers
from transept.core.runtime.log import log
from transept.core.training.precision import LossScale, Precision
from transept.core.training.task import Batch, Model, Task, Work
from transept.profiling.ranges import span

OUT_OF_MEMORY = "Lower -batchSize or the length of sequences, or try -recompute or -trainMode automp."


class Loader:
    """Brings a step's batches to the device. For a GPU, the next step's are made and pinned meanwhile."""

    def __init__(self, task: Task) -> None:
        self.task, self.device = task, task.ranks.device
        self._thread = ThreadPoolExecutor(1) if self.device.type == "cuda" else None
        self._ahead: dict[tuple[int, int, int], Future[Work]] = {}

    def load(self, epoch: int, index: int, split: int) -> Work:
        if self._thread:
            ready = self._ahead.get((epoch, index, split)) or self._thread.submit(self._pinned, epoch, index, split)
            following = (*divmod(epoch * self.task.steps_per_epoch + index + 1, self.task.steps_per_epoch), split)
            work = ready.result()
            self._ahead = {following: self._thread.submit(self._pinned, *following)}
        else:
            work = self.task.load(epoch, index, split)
        return Work([b.map(lambda x: x.to(self.device, non_blocking=True)) for b in work.batches], work.tokens)

    def _pinned(self, epoch: int, index: int, split: int) -> Work:
        work = self.task.load(epoch, index, split)
        with torch.cuda.device(self.device):
            return Work([batch.map(Tensor.pin_memory) for batch in work.batches], work.tokens)


class Stepper:
    """Takes steps. What it learns stays on the device, so an ordinary step never waits for a GPU."""

    def __init__(self, task: Task, model: Model, parallel: nn.Module) -> None:
        self.task, self.model, self.parallel = task, model, parallel
        self.settings, self.ranks = task.settings, task.ranks
        self.split = self.settings.batch_split
        self.loader = Loader(task)
        self.optimizers = Optimizers(model, self.settings)
        self.precision = Precision(self.settings, self.ranks.device)
        self.loss_scale = LossScale() if self.precision.kind == "fp16" else None
        self._buckets_settled = self.ranks.size <= 2
        self._aware = [module for module in model.modules() if isinstance(module, StepAware)]

    def step(self, number: int, lr_scale: float) -> tuple[Work, Tensor, Tensor]:
        """Take step `number`, from 0. Returns its work, this rank's summed loss, and the gradient's norm."""
        for module in self._aware:
            module.start_step(number)
        if not self._buckets_settled:
            # DDP regroups its buckets after its first pass, and a sum of three terms depends on their order.
            # Without a rehearsal, a resumed run's first step would round unlike the undisturbed run's.
            self._gradients(number)
            self._buckets_settled = True
        while True:
            work, loss = self._gradients(number)
            with span("Optimizer step"):
                norm = self.optimizers.clip(self.loss_scale.value if self.loss_scale else 1)
                if self.loss_scale and self.loss_scale.retry(math.isfinite(norm)):
                    continue  # the same batch again; every rank sees the same norm, so all retry
                self._update(number, lr_scale, norm)
                return work, loss, norm

    def _gradients(self, number: int) -> tuple[Work, Tensor]:
        epoch, index = divmod(number, self.task.steps_per_epoch)
        while True:
            with span("Data"):
                work = self.loader.load(epoch, index, self.split)
                self.task.start_step(index)
                self.optimizers.zero_grad()
                self._seed(number, self.ranks.rank)
            self._reducing = False
            try:
                losses = [self._accumulate(batch, work.tokens, batch is work.batches[-1]) for batch in work.batches]
                return work, sum(losses[1:], losses[0])
            except torch.OutOfMemoryError:
                if self._reducing or len(work.batches) < self.split:
                    raise TrainingFailed(f"Out of memory with -batchSplit {self.split}. {OUT_OF_MEMORY}") from None
            self.split *= 2
            log.warning(f"Out of memory. Trying the step again with -batchSplit {self.split}.")

    def _accumulate(self, batch: Batch, tokens: int, last: bool) -> Tensor:
        parallel = self.parallel if isinstance(self.parallel, DistributedDataParallel) else None
        with span("Forward pass"), self.precision.forward(), parallel.no_sync() if parallel else nullcontext():
            hidden = self.task.forward(self.parallel, batch)
        with span("Loss compute"), self.precision.forward():
            loss = self.model.output.loss(batch.pick(hidden), batch.targets, self.settings.label_smoothing)
            # The ranks' gradients are averaged, but each holds a share of a sum.
            objective = loss * (self.ranks.size / tokens)
            extras = (module.extra_loss() for module in self._aware if last)
            objective = sum((extra for extra in extras if extra is not None), objective)
        with span("Backward pass"), self.precision.kernels():
            if parallel and last:
                # Armed only now, so that a rank which ran out of memory before here can try again alone.
                parallel.reducer.prepare_for_backward([])
                self._reducing = True
            (objective * self.loss_scale.value if self.loss_scale else objective).backward()
        return loss.detach()

    def _update(self, number: int, lr_scale: float, norm: Tensor) -> None:
        if self.settings.moment_bits == 16:
            self._seed(number, self.ranks.size)  # every rank must round alike
        if not norm.is_cpu and self.optimizers.skips_on_device:
            self.optimizers.step(lr_scale, skip=~norm.isfinite())
        elif math.isfinite(norm):
            self.optimizers.step(lr_scale)
        for module in self._aware:
            module.finish_step()
        self.task.finish_step()

    def _seed(self, number: int, stream: int) -> None:
        """A step's randomness follows from its number, so there is no generator state to save."""
        seed = hash((self.settings.seed, number, stream)) % (1 << 63)
        torch.default_generator.manual_seed(seed)
        if self.ranks.device.type == "cuda":
            torch.cuda.default_generators[self.ranks.device.index].manual_seed(seed)

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizers.state_dict(),
            "lossScale": asdict(self.loss_scale) if self.loss_scale else None,
            "splits": self.ranks.gather(self.split),
            "task": self.task.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizers.load_state_dict(state["optimizer"])
        if self.loss_scale and state["lossScale"]:
            self.loss_scale = LossScale(**state["lossScale"])
        if len(state["splits"]) == self.ranks.size:
            self.split = state["splits"][self.ranks.rank]
        self.task.load_state_dict(state["task"])
