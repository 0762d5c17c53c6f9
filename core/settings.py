"""Every setting of a run. These classes give the flags, their help, the TOML keys and the checks."""

from collections.abc import Iterator
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any, Self

from transept.core.errors import UserError
from transept.core.options import camel, checked, flag, option, show

MT = {"task": ("mt",)}
LM = {"task": ("lm",)}
MANMP = {"train_mode": ("manmp",)}
RELATIVE = {"attention": ("relative",)}
ADAPTIVE = {"attention": ("adaptive",)}
BLOCKSPARSE = {"attention": ("blocksparse",)}
WINDOWED = BLOCKSPARSE | {"layout": ("local", "strided", "fixed")}
FEED_FORWARD = {"persistent_memory": (0,)}
LSH = {"attention": ("lsh",)}
ROTARY = ("rotary", "hybrid")  # the positions that turn queries and keys
ADAM = {"optimizer": ("adam", "adamw", "muon")}


@dataclass(frozen=True)
class DataSettings:
    """Data"""

    task: str = option("mt", "translation or language modelling", choices=("mt", "lm"), fixed=True)
    datapath: str = option("", "a folder of splits, or one file to split (default: data/)", adjustable=True)
    dataset: str = option("", "download a public corpus: multi30k or tinyshakespeare", adjustable=True)
    source_lang: str = option("en", "language to translate from", when=MT)
    target_lang: str = option("fr", "language to translate into", when=MT)
    columns: tuple[str, ...] = option((), "a table's source and target columns, by name or from 1", when=MT)
    encoding: str = option("utf-8", "encoding of text files that do not announce theirs")
    tokenizer: str = option(
        "subword", "subword, word, char, byte, space, or a SentencePiece model file (lm: byte)", fixed=True
    )
    vocab_size: int = option(0, "most entries in the vocabulary; 0 suits the corpus", fixed=True)
    joint_vocab: bool = option(True, "one vocabulary for both languages", when=MT, fixed=True)
    max_length: int = option(256, "longest sentence, in tokens", low=4, high=65536, when=MT, fixed=True)
    split_shares: tuple[float, ...] = option((90.0, 5.0, 5.0), "train, valid and test shares of one file", when=LM)
    context: int = option(128, "tokens predicted in each sequence (the target length)", low=1, when=LM)
    eval_context: int = option(0, "the target length in validation; 0 keeps -context", when=LM)
    ext_len: int = option(0, "earlier tokens fed before each sequence, with no loss", when=LM)


@dataclass(frozen=True)
class ModelSettings:
    """Model"""

    model_type: str = option("auto", "the model's size", choices=("auto", "tiny", "small", "large"))
    layers: int = option(0, "layers in each stack; 0 follows -modelType, as for every dimension", fixed=True)
    encoder_layers: int = option(0, "layers in the encoder", when=MT, fixed=True)
    decoder_layers: int = option(0, "layers in the decoder", when=MT, fixed=True)
    d_model: int = option(0, "width of the model", fixed=True)
    heads: int = option(0, "attention heads", fixed=True)
    d_head: int = option(0, "width of a head; 0 is -dModel over -heads", fixed=True)
    d_ff: int = option(0, "width of the feed-forward layer", when=FEED_FORWARD, fixed=True)
    norm: str = option("pre", "normalise before or after each sublayer", choices=("pre", "post"), fixed=True)
    final_norm: bool = option(True, "end a pre-norm stack with a LayerNorm", when={"norm": ("pre",)}, fixed=True)
    activation: str = option(
        "relu", "the nonlinearity", choices=("relu", "gelu", "quickgelu"), when=FEED_FORWARD, fixed=True
    )
    positions: str = option(
        "sinusoidal",
        "how tokens know their place; hybrid is rotary with sinusoids (default: as -modelType and -attention suit)",
        choices=("sinusoidal", "learned", "axial", "rotary", "hybrid", "none"),
        fixed=True,
    )
    max_positions: int = option(0, "positions that learned tables cover; 0 fits the longest input", fixed=True)
    scale_embeddings: bool = option(True, "multiply embeddings by the root of the width", fixed=True)
    tie_embeddings: bool = option(True, "share the embeddings with the output projection", fixed=True)
    attention_bias: bool = option(True, "biases in the attention's projections", fixed=True)
    output_bias: bool = option(True, "a bias in the output projection", fixed=True)
    init_std: float = option(0.0, "draw weights from a normal of this deviation; 0 scales by width")
    local_init: bool = option(
        False,
        "start each head looking at one nearby token",
        when={"positions": ROTARY, "attention_bias": (True,), "attention": ("dense", "blocksparse")},
    )
    cutoffs: tuple[int, ...] = option((), "borders of the adaptive embedding and softmax", low=1, when=LM, fixed=True)
    div_val: int = option(1, "each further cluster is this many times narrower", low=1, when=LM, fixed=True)
    tie_projections: bool = option(True, "share the later clusters' projections too", when=LM, fixed=True)
    sampled_softmax: int = option(0, "train against this many sampled words; 0 uses all", when=LM)
    dropout: float = option(0.1, "sets every dropout", high=0.99)
    attention_dropout: float = option(0.1, "dropout on attention weights", high=0.99)
    embedding_dropout: float = option(0.1, "dropout on embeddings", high=0.99)
    residual_dropout: float = option(0.1, "dropout on each sublayer's output", high=0.99)
    activation_dropout: float = option(0.1, "dropout inside the feed-forward layer", high=0.99, when=FEED_FORWARD)
    attention: str = option("dense", "dense, blocksparse, lsh, adaptive, relative, or a registered name", fixed=True)
    attention_options: tuple[str, ...] = option((), "KEY=VALUE settings of a backend that you registered", fixed=True)


@dataclass(frozen=True)
class RelativeSettings:
    """Attention: relative (Transformer-XL)"""

    attn_type: int = option(
        0,
        "0 relative sinusoids, 1 learned relative, 2 absolute sinusoids, 3 learned absolute at each layer",
        choices=(0, 1, 2, 3),
        when=RELATIVE,
        fixed=True,
    )
    mem_len: int = option(128, "layer inputs carried to the next sequence", when=RELATIVE | LM)
    same_length: bool = option(False, "every token sees exactly -memLen tokens", when=RELATIVE | LM)
    clamp_len: int = option(0, "cap on distances; 0 is none", when=RELATIVE | {"attn_type": (0, 1)})


@dataclass(frozen=True)
class AdaptiveSettings:
    """Attention: adaptive span"""

    span_limit: int = option(1024, "the longest span", low=1, when=ADAPTIVE, fixed=True)
    span_ramp: int = option(32, "length of the soft mask's ramp", low=1, when=ADAPTIVE, fixed=True)
    span_init: float = option(0.0, "first span, as a share of the limit", high=1, when=ADAPTIVE)
    span_loss: float = option(2e-6, "weight of the loss on spans", when=ADAPTIVE)
    persistent_memory: int = option(
        0, "learned keys and values a head, in place of the feed-forward layer", when=ADAPTIVE, fixed=True
    )


@dataclass(frozen=True)
class BlockSparseSettings:
    """Attention: block-sparse"""

    layout: str = option("local", "dense, local, strided, fixed, or an .npz file", when=BLOCKSPARSE, fixed=True)
    block_size: int = option(32, "side of a block", choices=(8, 16, 32, 64, 128), when=BLOCKSPARSE, fixed=True)
    window: int = option(128, "tokens in a window, and the stride of strided", low=1, when=WINDOWED, fixed=True)
    summary: int = option(
        32, "tokens that sum up a window", low=1, when=BLOCKSPARSE | {"layout": ("fixed",)}, fixed=True
    )
    summary_groups: int = option(
        1, "summary groups that the heads take turns over", low=1, when=BLOCKSPARSE | {"layout": ("fixed",)}, fixed=True
    )


@dataclass(frozen=True)
class LshSettings:
    """Attention: LSH (Reformer)"""

    hash_rounds: int = option(2, "rounds of hashing", low=1, high=64, when=LSH)
    bucket_size: int = option(64, "keys that a query sees in each round", low=2, when=LSH)


@dataclass(frozen=True)
class MemorySettings:
    """Saving memory"""

    reversible: bool = option(False, "reversible layers: activations are rebuilt, not kept", fixed=True)
    rev_threshold: int = option(0, "sequences up to this long keep their activations", when={"reversible": (True,)})
    recompute: bool = option(False, "run each layer again in the backward pass", adjustable=True)
    ff_chunks: int = option(1, "run the feed-forward layer in this many pieces, both ways", low=1, when=FEED_FORWARD)
    batch_split: int = option(0, "micro-batches a step on each device; 0 fits the memory", adjustable=True)


@dataclass(frozen=True)
class OptimizerSettings:
    """Optimizer and schedule"""

    batch_size: int = option(0, "tokens a step, over all devices; 0 follows -modelType")
    optimizer: str = option("adam", "the optimizer", choices=("adam", "adamw", "muon", "sgd", "adagrad", "adafactor"))
    schedule: str = option(
        "noam", "the rate after warm-up (lm: cosine)", choices=("noam", "cosine", "linear", "constant", "plateau")
    )
    lr: float = option(0.0, "the peak learning rate; 0 follows the optimizer, or -noamFactor")
    noam_factor: float = option(1.0, "sets the peak to this over √(dModel · warmup)", when={"schedule": ("noam",)})
    muon_lr: float = option(0.012, "peak rate of the matrices; -lr serves the rest", when={"optimizer": ("muon",)})
    min_lr: float = option(0.0, "floor of the rate", when={"schedule": ("cosine", "linear", "plateau")})
    warmup: int = option(2000, "steps of warm-up; unless given, shortened for a short run (lm: 200)")
    cooldown: float = option(0.0, "last share of the run, over which the rate falls to zero", high=1)
    plateau_factor: float = option(0.5, "cut of the rate on a plateau", high=1, when={"schedule": ("plateau",)})
    plateau_patience: int = option(0, "bad validations borne before a cut", when={"schedule": ("plateau",)})
    betas: tuple[float, ...] = option((0.9, 0.98), "Adam's two decay rates", high=0.999999, when=ADAM)
    epsilon: float = option(1e-9, "Adam's epsilon", when=ADAM)
    moment_bits: int = option(32, "width of Adam's moments", choices=(16, 32), when=ADAM)
    momentum: float = option(0.9, "momentum", high=0.9999, when={"optimizer": ("sgd", "muon")})
    weight_decay: float = option(0.0, "decay of matrices (adamw: 0.01)")
    clip_norm: float = option(1.0, "cap on the gradient's norm, per tensor for adagrad; 0 is none")
    label_smoothing: float = option(0.1, "label smoothing (lm: 0)", high=0.99)


@dataclass(frozen=True)
class PrecisionSettings:
    """Precision"""

    train_mode: str = option(
        "none", "fp32, mixed precision, or quantization-aware training", choices=("none", "automp", "manmp")
    )
    amp_dtype: str = option(
        "auto",
        "force a 16-bit type; storage computes in fp32 and keeps activations in bf16",
        choices=("auto", "bf16", "fp16", "storage"),
        when={"train_mode": ("automp", "manmp")},
    )
    weight_bits: int = option(16, "width of weights", low=2, high=16, when=MANMP)
    activation_bits: int = option(8, "width of activations", low=2, high=16, when=MANMP)
    requantize_outputs: bool = option(False, "quantize each layer's output too", when=MANMP)
    quant_start_step: int = option(0, "steps in floating point before quantization starts", when=MANMP)
    weight_scales: str = option(
        "row", "one scale for each output row, or tensor", choices=("row", "tensor"), when=MANMP
    )
    activation_ranges: str = option(
        "dynamic", "ranges per token, or a moving average", choices=("dynamic", "average"), when=MANMP
    )


@dataclass(frozen=True)
class RunSettings:
    """The run"""

    epochs: int = option(
        0, "stop after this many epochs; this, -maxSteps or -maxMinutes lifts the default limit", adjustable=True
    )
    max_steps: int = option(0, "stop after this many steps", adjustable=True)
    max_minutes: float = option(0.0, "stop after this many minutes", adjustable=True)
    patience: int = option(0, "stop after this many validations with no new best; 0 never", adjustable=True)
    valid_every: int = option(0, "steps between validations; 0 is each epoch", adjustable=True)
    valid_batches: int = option(0, "most batches in a validation; 0 is all")
    best_by: str = option("loss", "what makes a checkpoint the best", choices=("loss", "bleu"), when=MT)
    save_mode: str = option(
        "best", "all also keeps a checkpoint of every epoch", choices=("best", "all"), adjustable=True
    )
    save_every: int = option(0, "steps between writes of last.chkpt; 0 is every ten minutes", adjustable=True)
    keep_last: int = option(0, "keep the checkpoints of this many last validations", adjustable=True)
    log_every: int = option(50, "steps between log lines", low=1, adjustable=True)
    tensorboard: bool = option(False, "write TensorBoard curves into the run's folder", adjustable=True)
    out_dir: str = option("", "the run's folder (default: the next free models/model<N>)")
    resume: str = option("", "continue the run in this folder")
    init_from: str = option("", "start from this model's weights and vocabulary")
    seed: int = option(1, "seed of every random choice", high=2**32 - 1)
    devices: tuple[str, ...] = option((), "GPU numbers, or cpu (default: every GPU, else the CPU)", adjustable=True)
    reduce_dtype: str = option(
        "fp32", "type in which ranks exchange gradients", choices=("fp32", "bf16", "fp16"), adjustable=True
    )
    compile: bool = option(False, "compile the layers with torch.compile", adjustable=True)
    profile: int = option(0, "record this many steps after a warm-up, write profile.html, and stop")
    profile_warmup: int = option(5, "steps before -profile starts to record", low=1)
    profile_layers: bool = option(False, "add a range for each layer and its attention", adjustable=True)


GROUPS = (
    DataSettings,
    ModelSettings,
    OptimizerSettings,
    PrecisionSettings,
    RunSettings,
    MemorySettings,
    RelativeSettings,
    AdaptiveSettings,
    BlockSparseSettings,
    LshSettings,
)
OPTIONS: dict[str, Field[Any]] = {spec.name: spec for group in GROUPS for spec in fields(group)}


@dataclass(frozen=True)
class Settings(
    DataSettings,
    ModelSettings,
    OptimizerSettings,
    PrecisionSettings,
    RunSettings,
    MemorySettings,
    RelativeSettings,
    AdaptiveSettings,
    BlockSparseSettings,
    LshSettings,
):
    """All the groups in one flat object. `given` names the settings that the user chose."""

    given: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    @property
    def longest_input(self) -> int:
        return self.max_length + 1 if self.task == "mt" else max(self.context, self.eval_context) + self.ext_len

    def with_defaults(self, **values: Any) -> Self:
        """Change only those of the settings that the user left open."""
        return replace(self, **{name: value for name, value in values.items() if name not in self.given})

    def unmet_conditions(self, name: str) -> Iterator[str]:
        """What would have to be set for the setting `name` to have an effect."""
        for other, values in OPTIONS[name].metadata["when"].items():
            if getattr(self, other) not in values:
                yield f"{flag(other)} {' or '.join(map(show, values))}"

    def stored(self) -> dict[str, Any]:
        """The settings in effect, as a checkpoint and config.toml hold them."""
        values = {
            camel(name): getattr(self, name)
            for name in OPTIONS
            if name not in ("out_dir", "resume", "profile", "profile_warmup") and not any(self.unmet_conditions(name))
        }
        return {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        names = {camel(name): name for name in OPTIONS}
        if unknown := sorted(map(str, set(stored) - set(names))):
            raise UserError(
                f"The model uses settings that this version lacks ({', '.join(unknown)}). Upgrade Transept."
            )
        values = {names[key]: checked(OPTIONS[names[key]], value) for key, value in stored.items()}
        return cls(**values, given=frozenset(values))
