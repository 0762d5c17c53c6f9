"""The settings of the optimizer, the precision and the run."""

from dataclasses import dataclass

from transept.core.settings.data import MT
from transept.core.settings.model import BY_CHECK, BY_TYPE
from transept.core.settings.options import option
from transept.core.settings.validation import METRICS

LIMITS = ("epochs", "max_steps", "max_minutes")
PROFILE_SETTINGS = frozenset(("profile", "profile_warmup"))  # no file stores them
MANMP = {"train_mode": ("manmp",)}
GROUP_SIZE, GROUP_SIZES = 32, (32, 64, 128, 256)
ADAM = {"optimizer": ("adam", "adamw", "muon")}
CUSTOM = "custom"  # stands for an object that a Python program gives


@dataclass(frozen=True)
class OptimizerSettings:
    """Optimizer and schedule"""

    batch_size: int = option(0, "tokens a step, over all devices", resolved=BY_TYPE)
    optimizer: str = option(
        "adam",
        "the optimizer; in Python, also a class",
        choices=("adam", "adamw", "muon", "sgd", "adagrad", "adafactor", CUSTOM),
    )
    schedule: str = option(
        "noam",
        "the rate after warm-up",
        resolved="noam; for lm cosine",
        choices=("noam", "cosine", "linear", "constant", "plateau"),
    )
    lr: float = option(0.0, "the peak learning rate", resolved="by -noamFactor or -optimizer")
    noam_factor: float = option(
        1.0, "sets the peak to this over √(dModel · warmup)", resolved=f"{BY_TYPE}, or 1", when={"schedule": ("noam",)}
    )
    muon_lr: float = option(0.012, "peak rate of the matrices; -lr serves the rest", when={"optimizer": ("muon",)})
    min_lr: float = option(0.0, "floor of the rate", when={"schedule": ("cosine", "linear", "plateau")})
    warmup: int = option(2000, "steps of warm-up", resolved=f"{BY_TYPE}, or 2000; for lm 200")
    cooldown: float = option(
        0.0, "last share of the run, over which the rate falls to zero", resolved=f"{BY_TYPE}, or 0", high=1
    )
    plateau_factor: float = option(0.5, "cut of the rate on a plateau", high=1, when={"schedule": ("plateau",)})
    plateau_patience: int = option(0, "bad validations borne before a cut", when={"schedule": ("plateau",)})
    betas: tuple[float, ...] = option((0.9, 0.98), "Adam's two decay rates", high=0.999999, when=ADAM)
    epsilon: float = option(1e-9, "Adam's epsilon", when=ADAM)
    moment_bits: int = option(32, "width of Adam's moments", choices=(16, 32), when=ADAM)
    momentum: float = option(0.9, "momentum", high=0.9999, when={"optimizer": ("sgd", "muon")})
    weight_decay: float = option(0.0, "decay of matrices", resolved="0; for adamw 0.01")
    clip_norm: float = option(1.0, "cap on the gradient's norm, per tensor for adagrad; 0 is none")
    loss: str = option("cross-entropy", "in Python, also a function", choices=("cross-entropy", CUSTOM))
    label_smoothing: float = option(
        0.1, "label smoothing, in training only", resolved="0.1; for lm 0", high=0.99, when={"loss": ("cross-entropy",)}
    )
    r_drop: float = option(0.0, "R-Drop: run each batch twice, and add this times the two passes' divergence", high=100)
    ema: float = option(0.0, "validate and save a moving average of the weights, with this decay a step", high=0.999999)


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
    tf32: bool = option(False, "let a GPU's fp32 products round their inputs to TF32", adjustable=True)
    weight_bits: int = option(16, "width of weights", low=2, high=16, when=MANMP)
    activation_bits: int = option(8, "width of activations", low=2, high=16, when=MANMP)
    requantize_outputs: bool = option(False, "quantize each layer's output too", when=MANMP)
    quant_start_step: int = option(0, "steps in floating point before quantization starts", when=MANMP)
    weight_scales: str = option(
        "row", "one scale for each output row, or tensor", choices=("row", "tensor"), when=MANMP
    )
    group_size: int = option(
        GROUP_SIZE,
        "weights of a row that share a further scale; 0 is none",
        choices=(0, *GROUP_SIZES),
        when=MANMP | {"weight_scales": ("row",), "weight_bits": (2, 3, 4, 5, 6)},
    )
    activation_ranges: str = option(
        "dynamic", "ranges per token, or a moving average", choices=("dynamic", "average"), when=MANMP
    )


@dataclass(frozen=True)
class RunSettings:
    """The run"""

    epochs: int = option(0, "stop after this many epochs", resolved=BY_TYPE, adjustable=True)
    max_steps: int = option(0, "stop after this many steps", resolved=BY_TYPE, adjustable=True)
    max_minutes: float = option(0.0, "stop after this many minutes", adjustable=True)
    patience: int = option(0, "stop after this many validations with no new best; 0 never", adjustable=True)
    valid_every: int = option(0, "steps between validations", resolved="an epoch", adjustable=True)
    valid_batches: int = option(0, "most batches in a validation", resolved="all")
    best_by: str = option(
        "loss", "what chooses best.chkpt; in Python, also a function", choices=("loss", *METRICS, CUSTOM), when=MT
    )
    save_mode: str = option(
        "best", "all also keeps a checkpoint of every epoch", choices=("best", "all"), adjustable=True
    )
    save_every: int = option(0, "steps between writes of last.chkpt", resolved="ten minutes", adjustable=True)
    keep_last: int = option(0, "keep the checkpoints of this many last validations", adjustable=True)
    log_every: int = option(50, "steps between log lines", low=1, adjustable=True)
    tensorboard: bool = option(False, "write TensorBoard curves into the run's folder", adjustable=True)
    out_dir: str = option("", "the run's folder", resolved="the next free models/modelN")
    resume: str = option("", "continue the run in this folder")
    init_from: str = option("", "start from this model's weights and vocabulary")
    seed: int = option(1, "seed of every random choice", high=2**32 - 1)
    devices: tuple[str, ...] = option((), "GPU numbers, or cpu", resolved="every GPU, else the CPU", adjustable=True)
    reduce_dtype: str = option(
        "fp32", "type in which ranks exchange gradients", choices=("fp32", "bf16", "fp16"), adjustable=True
    )
    shard: bool = option(
        False, "spread the weights, gradients and optimizer state over the devices (FSDP2)", adjustable=True
    )
    peer_timeout: float = option(
        600.0,
        "seconds to wait for a process of a cluster's job that is late or silent",
        low=1,
        high=1e6,
        adjustable=True,
    )
    static_shapes: bool | str = option(
        "auto",
        "fixed shapes, so that a GPU can compile and capture the step; auto takes them where a check finds them right "
        "and faster, and checked wherever it finds them right",
        words=("auto", "checked"),
        adjustable=True,
    )
    compile: bool = option(False, "compile the layers with torch.compile", resolved=BY_CHECK, adjustable=True)
    cuda_graph: bool = option(
        True, "replay each step as one CUDA graph", when={"static_shapes": (True, "auto", "checked")}, adjustable=True
    )
    profile: int = option(0, "record this many steps after a warm-up, write profile.html, and stop")
    profile_warmup: int = option(5, "steps before -profile starts to record", low=1)
    profile_layers: bool = option(False, "add a range for each layer and its attention", adjustable=True)
