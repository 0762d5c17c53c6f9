"""The settings that prepare a translation model for real text: markup, terms, numbers and lengths."""

from dataclasses import dataclass

from transept.core.settings.data import MT
from transept.core.settings.options import option


@dataclass(frozen=True)
class RealTextSettings:
    """Real text"""

    augment: float = option(
        0.05, "share of pairs that teach placeholders, if the vocabulary can mark them", high=1, when=MT
    )
    max_output_ratio: float = option(
        0.0, "most target tokens a source token", resolved="by the corpus", high=1000, when=MT
    )
    keep_numbers: bool | str = option(
        "auto", "translations keep a number's digits; auto learns it from the corpus", words=("auto",), when=MT
    )
    typography: tuple[str, ...] = option(
        ("auto",), "apostrophes and spaces at punctuation; auto learns them when fine-tuning; or none", when=MT
    )
