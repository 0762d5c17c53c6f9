"""The settings of the model."""

from dataclasses import dataclass

from transept.core.settings.data import LM, MT
from transept.core.settings.options import option

FEED_FORWARD = {"persistent_memory": (0,)}
DENSE = {"attention": ("dense",)}
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "quickgelu", "silu")
BUCKETS = (0, 8, 16, 32, 64, 128)
DROPOUTS = ("attention_dropout", "embedding_dropout", "residual_dropout", "activation_dropout")
BY_TYPE, BY_CHECK = "by -modelType", "by the GPU's check"
ROTARY = ("rotary", "hybrid")  # the kinds of position that rotate queries and keys


@dataclass(frozen=True)
class ModelSettings:
    """Model"""

    model_type: str = option("auto", "the model's size", choices=("auto", "tiny", "small", "large", "student"))
    layers: int = option(0, "layers in each stack", resolved=BY_TYPE, fixed=True)
    encoder_layers: int = option(0, "layers in the encoder", resolved=BY_TYPE, when=MT, fixed=True)
    decoder_layers: int = option(0, "layers in the decoder", resolved=BY_TYPE, when=MT, fixed=True)
    d_model: int = option(0, "width of the model", resolved=BY_TYPE, fixed=True)
    heads: int = option(0, "attention heads", resolved=BY_TYPE, fixed=True)
    d_head: int = option(0, "width of a head", resolved="-dModel / -heads", fixed=True)
    d_ff: int = option(0, "width of the feed-forward layer", resolved=BY_TYPE, when=FEED_FORWARD, fixed=True)
    norm: str = option("pre", "normalise before or after each sublayer", choices=("pre", "post"), fixed=True)
    final_norm: bool = option(True, "end a pre-norm stack with a LayerNorm", when={"norm": ("pre",)}, fixed=True)
    activation: str = option("relu", "the nonlinearity", choices=ACTIVATIONS, when=FEED_FORWARD, fixed=True)
    positions: str = option(
        "sinusoidal",
        "how tokens know their place; hybrid is rotary with sinusoids",
        resolved="by -modelType and -attention",
        choices=("sinusoidal", "learned", "axial", "rotary", "hybrid", "none"),
        fixed=True,
    )
    max_positions: int = option(0, "positions that learned tables cover", resolved="the longest input", fixed=True)
    scale_embeddings: bool = option(True, "multiply embeddings by the root of the width", fixed=True)
    tie_embeddings: bool = option(True, "share the embeddings with the output projection", fixed=True)
    attention_bias: bool = option(True, "biases in the attention's projections", fixed=True)
    output_bias: bool = option(True, "a bias in the output projection", fixed=True)
    conventions: tuple[str, ...] = option(
        (), "KEY=VALUE departures from the usual layers, such as rmsNorm=True gated=True", fixed=True
    )
    init_std: float = option(0.0, "draw weights from a normal of this deviation; 0 scales by width")
    init_scheme: str = option(
        "own",
        "draw the first weights as GPT-2, Transformer-XL or PyTorch's own layers do",
        choices=("own", "gpt2", "xl", "pytorch"),
        when=LM,
    )
    local_init: bool = option(
        False,
        "start each head looking at one nearby token",
        resolved=BY_TYPE,
        when={"positions": ROTARY, "attention_bias": (True,), "attention": ("dense", "blocksparse")},
    )
    cutoffs: tuple[int, ...] = option((), "borders of the adaptive embedding and softmax", low=1, when=LM, fixed=True)
    div_val: int = option(1, "each further cluster is this many times narrower", low=1, when=LM, fixed=True)
    tie_projections: bool = option(True, "share the later clusters' projections too", when=LM, fixed=True)
    sampled_softmax: int = option(0, "train against this many sampled words; 0 uses all", when=LM)
    dropout: float = option(0.1, "sets every dropout", resolved=f"{BY_TYPE}, or 0.1", high=0.99)
    attention_dropout: float = option(0.1, "dropout on attention weights", resolved="-dropout", high=0.99)
    embedding_dropout: float = option(0.1, "dropout on embeddings", resolved="-dropout", high=0.99)
    residual_dropout: float = option(0.1, "dropout on each sublayer's output", resolved="-dropout", high=0.99)
    activation_dropout: float = option(
        0.1, "dropout inside the feed-forward layer", resolved="-dropout", high=0.99, when=FEED_FORWARD
    )
    attention: str = option("dense", "dense, blocksparse, lsh, adaptive, relative, or a registered name", fixed=True)
    flex_attention: bool = option(
        False,
        "run attention on a GPU as FlexAttention's fused kernels",
        resolved=BY_CHECK,
        when=LM | {"attention": ("blocksparse", "adaptive", "relative")},
        adjustable=True,
    )
    triton_attention: bool = option(
        False,
        "run attention over packed rows on a GPU as Transept's own Triton kernel",
        resolved=BY_CHECK,
        when=MT | {"static_shapes": (True,)},
        adjustable=True,
    )
    attention_options: tuple[str, ...] = option((), "KEY=VALUE settings of a backend that you registered", fixed=True)


@dataclass(frozen=True)
class MemorySettings:
    """Saving memory"""

    reversible: bool = option(False, "reversible layers: activations are rebuilt, not kept", fixed=True)
    rev_threshold: int = option(0, "sequences up to this long keep their activations", when={"reversible": (True,)})
    recompute: bool = option(False, "run each layer again in the backward pass", adjustable=True)
    ff_chunks: int = option(1, "run the feed-forward layer in this many pieces, both ways", low=1, when=FEED_FORWARD)
    batch_split: int = option(0, "micro-batches a step on each device", resolved="by the memory", adjustable=True)
