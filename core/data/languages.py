"""Language tags and names, as langcodes understands them. Nothing else in Transept parses one."""

import functools
from dataclasses import dataclass

import langcodes

# The ISO 15924 scripts that put no spaces between words.
_UNSPACED = {"Hans", "Hant", "Hani", "Jpan", "Hira", "Kana", "Thai", "Laoo", "Khmr", "Mymr", "Tibt", "Yiii"}


@dataclass(frozen=True)
class Language:
    code: str  # the shortest ISO 639 code, as "zh"
    script: str  # the ISO 15924 code, stated or else the usual one, as "Hans"

    @property
    def spaced(self) -> bool:
        """Whether it is written with spaces between words."""
        return self.script not in _UNSPACED


@functools.lru_cache(4096)
def parse_language(tag: str) -> Language:
    """What `zh`, `zh-Hans`, `zho_Hans`, `fr-FR` or `French` names. Any other label is its own code, in Latin script."""
    try:
        found = langcodes.get(tag) if langcodes.tag_is_valid(tag) else langcodes.find(tag)
    except LookupError:
        return Language(tag.casefold(), "Latn")
    return Language(found.prefer_macrolanguage().language or tag.casefold(), found.maximize().script or "Latn")
