"""How a module takes part in a training step beyond its forward pass."""

from torch import Tensor


class StepAware:
    """A mixin for modules. The trainer finds them in the model and calls these."""

    def start_step(self, step: int) -> None:
        """Before the forward pass of `step`, counted from 0."""

    def extra_loss(self) -> Tensor | None:
        """A term added to the mean loss a token, and left out of the reported loss."""
        return None

    def finish_step(self) -> None:
        """After the optimizer's update."""
