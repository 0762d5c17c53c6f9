"""Growing a vocabulary for a new script or domain. Old entries keep their meaning."""

from collections.abc import Sequence

from transept.core.data.tokenizers import SPECIALS, SubwordTokenizer, Tokenizer, VocabularyTokenizer
from transept.core.errors import UserError


def grown(old: Tokenizer, learned: Tokenizer, most: int) -> Tokenizer:
    """`old` with up to `most` entries that only `learned` has, a tokenizer of its kind learned from the new text."""
    known = set(old.pieces)
    missing = [piece for piece in learned.pieces[len(SPECIALS) :] if piece not in known]
    if isinstance(old, VocabularyTokenizer):
        return VocabularyTokenizer(old.kind, [*old.state["pieces"], *missing[:most]], old.language).with_tags(old.tags)
    if not isinstance(old, SubwordTokenizer):
        raise UserError("-growVocab cannot add to bytes, which spell every text already. Leave it out.")
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined, unused-ignore]

    model = ModelProto.FromString(old.model)
    # Characters come first, as every merge is made of them. The new merges rank after all the old ones.
    missing = sorted((piece for piece in missing if not piece.startswith("<0x")), key=lambda piece: len(piece) > 1)
    lowest = min(piece.score for piece in model.pieces)
    for rank, piece in enumerate(missing[:most], 1):
        model.pieces.add(piece=piece, score=lowest - rank / 16)
    return SubwordTokenizer(model.SerializeToString()).with_tags(old.tags)


def spellings(old: Tokenizer, new: Tokenizer) -> Sequence[list[int]]:
    """Each entry of `new` as tokens of `old`: itself, or the tokens that used to spell it. A tag is a start marker."""
    numbers = {piece: number for number, piece in reversed(list(enumerate(old.pieces)))}
    first_tag = len(new) - len(new.tags)

    def spelling(number: int, piece: str) -> list[int]:
        if piece in numbers:
            return [numbers[piece]]
        return [old.bos_id] if number >= first_tag else old.encode([piece.replace("▁", " ")])[0] or [old.unk_id]

    return [spelling(number, piece) for number, piece in enumerate(new.pieces)]
