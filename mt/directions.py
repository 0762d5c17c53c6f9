"""Several language pairs in one model. The decoder starts from a token that names its target language."""

import re
from collections.abc import Sequence
from dataclasses import replace

from transept.core.checkpoint.format import Checkpoint
from transept.core.data.languages import best_matches
from transept.core.data.tokenizers import Tokenizer
from transept.core.errors import UserError
from transept.core.runtime.log import log
from transept.core.settings.data import DataSettings

Direction = tuple[str, str]


def directions_of(config: DataSettings) -> list[Direction]:
    directions = []
    for text in config.directions:
        found = re.fullmatch(r"([^:]+):([^:]+)", text) or re.fullmatch(r"([^-]+)-([^-]+)", text)
        if not found or (found[1], found[2]) in directions:
            raise UserError(
                f"-directions takes different pairs such as en-fr, or en:zh-Hans where a tag has a hyphen; not {text}."
            )
        directions.append((found[1], found[2]))
    return directions or [(config.source_lang, config.target_lang)]


def tokenizers_into(language: str, tokenizers: Sequence[Tokenizer]) -> list[Tokenizer]:
    """The source's tokenizer, and the target's with the start token for `language`."""
    source, target = tokenizers
    if not target.tags:
        return [source, target]
    return [source, target.starting_with(target.tags[best_matches(language, target.tags)[0]])]


def in_direction(checkpoint: Checkpoint, source_lang: str | None = None, target_lang: str | None = None) -> Checkpoint:
    """The model as one that has a single direction: the first of its own that has these languages."""
    known = fitting = directions_of(checkpoint.settings)
    for side, (language, word) in enumerate(((source_lang, "from"), (target_lang, "into"))):
        if language:
            fitting = [fitting[index] for index in best_matches(language, [pair[side] for pair in fitting])]
            if not fitting:
                names = ", ".join(map(" to ".join, known))
                raise UserError(f"This model does not translate {word} {language}. It knows {names}.")
    source, target = fitting[0]
    if len(fitting) > 1:
        others = ", ".join(map(" to ".join, fitting[1:]))
        log.info(f"Translating {source} to {target}. -sourceLang and -targetLang choose {others}.")
    settings = replace(checkpoint.settings, source_lang=source, target_lang=target, directions=())
    return replace(checkpoint, settings=settings, tokenizers=tokenizers_into(target, checkpoint.tokenizers))
