"""The settings that train only a part of a model."""

from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase

from transept.core.settings.options import option


@dataclass(frozen=True)
class FineTuningSettings:
    """Fine-tuning in little memory"""

    freeze: tuple[str, ...] = option((), "parts that are not trained, such as encoder, embeddings or layers.[0-2]")
    unfreeze: tuple[str, ...] = option((), "parts that are trained in full, in spite of -freeze and -loraRank")
    lora_rank: int = option(0, "train only an update of this rank for each matrix of the layers (LoRA); 0 is off")
    lora_alpha: float = option(0.0, "the update is scaled by this over -loraRank", resolved="twice the rank")

    def freezes(self, names: Collection[str]) -> bool:
        """Whether the weight with these names is frozen. A tied weight has several."""
        frozen, unfrozen = (
            any(is_named(name, pattern) for name in names for pattern in patterns)
            for patterns in (self.freeze, self.unfreeze)
        )
        return not unfrozen and (frozen or self.lora_rank > 0)


def is_named(name: str, pattern: str) -> bool:
    """A pattern starts after a dot or an underscore and ends at a dot, so that layers.1 is not layers.10."""
    return fnmatchcase(f".{name}.", f"*[._]{pattern}.*")
