"""BLEU and chrF, by sacreBLEU, on detokenized text."""

import time
from collections.abc import Iterable, Sequence
from typing import Any

from transept.core.data.languages import parse_language
from transept.core.errors import UserError
from transept.mt.decoding.translator import Translator


def bleu_metric(language: str, lowercase: bool = False) -> Any:
    from sacrebleu import BLEU

    # Japanese and Korean word splitters are packages of their own; characters need none.
    tokenize = {"zh": "zh", "ja": "char", "ko": "char"}.get(parse_language(language).code, "13a")
    return BLEU(lowercase=lowercase, tokenize=tokenize, force=True)


def corpus_bleu(hypotheses: Sequence[str], references: Sequence[str], language: str) -> float:
    return float(bleu_metric(language).corpus_score(hypotheses, [references]).score)


def evaluate(
    translator: Translator, pairs: Iterable[tuple[str, str]], *, lowercase: bool = False, **search: Any
) -> dict[str, Any]:
    """Translate each pair's source, with `Translator.translate`'s options, and score it against the target."""
    from sacrebleu import CHRF

    pairs = list(pairs)
    if not pairs:
        raise UserError("There are no sentences to evaluate on.")
    references = [[reference for _, reference in pairs]]
    start = time.perf_counter()
    hypotheses = translator.translate([source for source, _ in pairs], **search)
    seconds = time.perf_counter() - start
    bleu, chrf = bleu_metric(translator.settings.target_lang, lowercase), CHRF(lowercase=lowercase)
    return {
        "bleu": bleu.corpus_score(hypotheses, references).score,
        "chrf": chrf.corpus_score(hypotheses, references).score,
        "signature": str(bleu.get_signature()),
        "chrfSignature": str(chrf.get_signature()),
        "sentences": len(pairs),
        "sentencesPerSecond": len(pairs) / seconds,
        "mode": translator.description,
    }
