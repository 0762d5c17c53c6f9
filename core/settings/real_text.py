"""The settings that prepare a translation model for real text: markup, terms, numbers and lengths."""

from dataclasses import dataclass

from transept.core.settings.data import MT
from transept.core.settings.options import option


@dataclass(frozen=True)
class RealTextSettings:
    """Real text"""

    augment: float = option(
        0.0, "share of pairs that teach placeholders, tags and terms (a new run: 0.05)", high=1, when=MT
    )
    max_output_ratio: float = option(
        2.0, "most target tokens a source token (a new run learns it)", low=0.1, high=1000, when=MT
    )
    keep_numbers: bool = option(True, "translations keep a number's digits (a new run learns it)", when=MT)
