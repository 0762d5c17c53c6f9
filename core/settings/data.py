"""The settings that say what is read, and how it is tokenized."""

from dataclasses import dataclass

from transept.core.settings.options import option

MT = {"task": ("mt",)}
LM = {"task": ("lm",)}
FAULTS = ("duplicates", "leaks", "copies", "ratios", "languages", "misaligned", "mismatched")


@dataclass(frozen=True)
class DataSettings:
    """Data"""

    task: str = option("mt", "translation or language modelling", choices=("mt", "lm"), fixed=True)
    datapath: str = option("", "a folder of splits, or one file to split", resolved="data/", adjustable=True)
    dataset: str = option("", "download a public corpus: multi30k or tinyshakespeare", adjustable=True)
    mix_with: tuple[str, ...] = option((), "further corpora; -datapath A B is short for it", when=MT, adjustable=True)
    train_only: tuple[str, ...] = option(
        (), "corpora that are never validated or tested on, such as back-translations", when=MT, adjustable=True
    )
    weights: tuple[float, ...] = option((), "each corpus's share of the steps", resolved="by size", when=MT)
    mix_temperature: float = option(
        1.0,
        "shares follow size to the power 1 / this, so more evens them out",
        resolved="1; with -directions 3",
        low=1,
        when=MT,
    )
    also_validate: tuple[str, ...] = option(
        (), "corpora that are only validated on", resolved="with -initFrom the model's own", when=MT, adjustable=True
    )
    directions: tuple[str, ...] = option((), "several language pairs in one model, as en-fr en-de", when=MT)
    source_lang: str = option("en", "language to translate from", when=MT)
    target_lang: str = option("fr", "language to translate into", when=MT)
    columns: tuple[str, ...] = option((), "a table's source and target columns, by name or from 1", when=MT)
    split_seed: int = option(
        1, "with their text, decides which pairs are held out", resolved="1, or the parent's or teacher's", when=MT
    )
    keep_leaks: bool = option(False, "train on the sources of your own validation and test splits, and score them")
    drop: tuple[str, ...] = option(
        (), "leave out the training pairs with these faults", choices=(*FAULTS, "all"), when=MT
    )
    encoding: str = option("utf-8", "encoding of text files that do not announce theirs")
    tokenizer: str = option(
        "subword",
        "subword, word, char, byte, space, a SentencePiece model, or for lm a tokenizer.json",
        resolved="subword; for lm byte",
        fixed=True,
    )
    vocab_size: int = option(0, "most entries in the vocabulary", resolved="by the corpus", fixed=True)
    joint_vocab: bool = option(True, "one vocabulary for both languages", when=MT, fixed=True)
    target_vocab_size: int = option(
        0,
        "most entries in the target's vocabulary",
        resolved="-vocabSize",
        when=MT | {"joint_vocab": (False,)},
        fixed=True,
    )
    grow_vocab: int = option(0, "with -initFrom, add up to this many entries learned from the new corpus", when=MT)
    max_length: int = option(256, "longest sentence, in tokens", low=4, high=65536, when=MT, fixed=True)
    split_shares: tuple[float, ...] = option((90.0, 5.0, 5.0), "train, valid and test shares of one file", when=LM)
    context: int = option(
        128, "tokens predicted in each sequence (the target length)", resolved="by -modelType, or 128", low=1, when=LM
    )
    eval_context: int = option(0, "the target length in validation", resolved="-context", when=LM)
    ext_len: int = option(0, "earlier tokens fed before each sequence, with no loss", when=LM)
