"""All that the trainer knows of a task: batches, a loss, a validation and state to carry."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from transept.core.data.tokenizers import Tokenizer
from transept.core.nn.loss import Output
from transept.core.runtime.ranks import Ranks
from transept.core.settings import Settings


class Model(nn.Module):
    """Its forward pass ends in hidden states [batch, length, d_model], which `output` scores."""

    output: Output


@dataclass(frozen=True)
class Batch:
    """One micro-batch."""

    inputs: tuple[Tensor | None, ...]
    scored: Tensor  # [tokens]: which of the batch · length hidden states have a target
    targets: Tensor  # [tokens]
    slots: int  # input positions, padding included
    padding: int

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        inputs = tuple(None if x is None else change(x) for x in self.inputs)
        return replace(self, inputs=inputs, scored=change(self.scored), targets=change(self.targets))

    def pick(self, hidden: Tensor) -> Tensor:
        """The hidden states [tokens, d_model] that go with `targets`."""
        hidden = hidden.flatten(0, 1)
        return hidden if len(hidden) == len(self.scored) else hidden.index_select(0, self.scored)


@dataclass(frozen=True)
class Work:
    """One rank's share of a step."""

    batches: list[Batch]
    tokens: int  # real target tokens of the whole step, over all ranks


class Task(ABC):
    settings: Settings  # with everything resolved that depends on the data
    tokenizers: list[Tokenizer]
    fingerprint: str  # changes when the training or validation data does
    label: str  # names the data in logs and plots
    steps_per_epoch: int
    largest_batch: tuple[int, int]  # sequences and their length, for the estimate of memory
    ranks: Ranks

    @abstractmethod
    def build_model(self) -> Model: ...

    @abstractmethod
    def load(self, epoch: int, index: int, split: int) -> Work:
        """This rank's share of a step, in at most `split` micro-batches. Depends on its arguments alone."""

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(*batch.inputs)

    def start_step(self, index: int) -> None:
        """Before each attempt at the epoch's step `index`."""
        return

    def finish_step(self) -> None:
        """After the attempt that counts."""
        return

    @abstractmethod
    def validate(self, model: Any, max_batches: int) -> dict[str, Any]:
        """`loss` and the task's own metrics, the same on every rank."""

    @abstractmethod
    def samples(self, model: Any) -> list[dict[str, str]]:
        """A few of the model's outputs, to show at the end."""

    def state_dict(self) -> dict[str, Any]:
        """Called on every rank; rank 0's answer is saved."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        return
