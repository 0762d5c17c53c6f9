"""The settings that make a small, fast student of a larger translation model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transept.core.settings.data import MT
from transept.core.settings.options import option

SHORTLIST = MT | {"shortlist": (True,)}
# What `-modelType student` switches on. The rest of its recipe depends on the corpus.
_STUDENT = {"optimizer": "muon", "schedule": "linear", "train_mode": "manmp", "weight_bits": 8, "shortlist": True}


@dataclass(frozen=True)
class DistillationSettings:
    """Distillation"""

    teacher: tuple[str, ...] = option(
        (), "train on this model's or ensemble's translations, in place of the references", when=MT, adjustable=True
    )
    teacher_beam: int = option(4, "the teacher's beam size", low=1, high=1000, when=MT)
    teacher_weight: float = option(
        0.0, "share of the loss that follows the teacher's distribution, in the teacher's vocabulary", high=1, when=MT
    )
    shortlist: bool = option(
        False, "store a lexical shortlist, which speeds up decoding", resolved="False; for a student True", when=MT
    )
    shortlist_common: int = option(200, "frequent tokens that every sentence may use", low=20, when=SHORTLIST)
    shortlist_translations: int = option(30, "most further tokens for each source token", low=1, when=SHORTLIST)


def student_modes(given: Mapping[str, Any]) -> dict[str, Any]:
    """A student's modes. They are set before the flags are checked, so that `-weightBits 4` needs no `-trainMode`."""
    return dict(_STUDENT) if given.get("model_type") == "student" else {}
