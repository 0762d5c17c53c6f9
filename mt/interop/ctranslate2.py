"""A translation model in CTranslate2's format."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from transept.core.checkpoint.format import Checkpoint
from transept.core.checkpoint.inference import Unfilled, plain_model, scheme_for
from transept.core.checkpoint.overwrite import refuse_overwrite
from transept.core.data import words
from transept.core.data.tokenizers import SubwordTokenizer, Tokenizer
from transept.core.errors import UserError
from transept.core.quantization.integer import quantize_weight
from transept.core.quantization.scheme import Scheme, largest
from transept.core.runtime.log import log
from transept.core.settings import Settings
from transept.core.settings.model import ROTARY
from transept.core.transformer.config import ModelConfig
from transept.core.transformer.layers import Layer
from transept.mt.directions import in_direction
from transept.mt.model import Transformer, build_model

_EXAMPLE = '''"""Translates UTF-8 text, one sentence a line, with CTranslate2: python example.py < source.txt"""

import sys
import unicodedata
from pathlib import Path

import ctranslate2
{imports}
folder = Path(__file__).parent
translator = ctranslate2.Translator(str(folder))
{setup}longest = {longest}  # tokens that the model can read at once


def translate(tokens):
    limit = min(int({ratio} * len(tokens)) + 10, longest)
    options = {{"beam_size": 1, "max_decoding_length": limit, "max_input_length": 0, "disable_unk": {no_unk}}}
    pieces = translator.translate_batch([tokens], **options)[0].hypotheses[0]
    return {join}


sys.stdin.reconfigure(encoding="utf-8-sig", newline=None)
sys.stdout.reconfigure(encoding="utf-8")
for number, line in enumerate(sys.stdin, 1):
    line = unicodedata.normalize("NFC", line).strip()
    tokens = {split}
    parts = [tokens[start : start + longest] for start in range(0, len(tokens), longest)]
    if len(parts) > 1:
        print(f"Line {{number}} has over {{longest}} tokens, so it is translated in parts.", file=sys.stderr)
    print(" ".join(" ".join(map(translate, parts)).splitlines()), flush=True)
'''
# For each kind of tokenizer: the example's imports, its set-up, text to tokens, and tokens to text.
_TOKENIZING = {
    "subword": (
        "import sentencepiece\n",
        'source = sentencepiece.SentencePieceProcessor(str(folder / "source.spm"))\n'
        'target = sentencepiece.SentencePieceProcessor(str(folder / "target.spm"))\n',
        "source.encode(line, out_type=str)",
        "target.decode_pieces(pieces)",
    ),
    "word": ("import words\n", "", "words.split_words(line, {source!r})", "words.join_words(pieces, {target!r})"),
    "space": ("", "", "line.split()", '" ".join(pieces)'),
    "char": ("", "", "list(line)", '"".join(pieces)'),
    "byte": (
        "",
        "",
        '["<0x%02X>" % byte for byte in line.encode()]',
        'bytes(int(p[3:5], 16) for p in pieces).decode(errors="replace")',
    ),
}


def export_ctranslate2(
    model: str | Path, output: str | Path, *, mode: str | None = None, target_lang: str | None = None
) -> str:
    """Write a new folder with the model, its tokenizer and example.py. Returns the mode, full or int8."""
    checkpoint, folder = in_direction(Checkpoint.load(model, "mt"), None, target_lang), Path(output).expanduser()
    refuse_overwrite(folder)
    _refuse_inexpressible(checkpoint.settings)
    if mode not in (None, "full", "int8"):
        raise UserError(f"An export's -mode is full or int8, not {mode!r}.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"-output {folder} is not empty. Name a new folder.")
    own = scheme_for(checkpoint)
    int8 = mode == "int8" if mode else own and own.weight_bits <= 8
    scheme = scheme_for(checkpoint, "int8") if int8 else None
    if own and not (scheme and own.activation_bits == 8 and own.dynamic and not own.requantize_outputs):
        log.info("CTranslate2 does not treat activations as this model was quantized, so outputs can differ.")
    spec = _specification(plain_model(checkpoint, build_model), checkpoint, scheme)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            whole = Path(scratch) / "model"
            whole.mkdir()
            spec.save(str(whole))
            _write_tokenizing(whole, checkpoint.tokenizers, checkpoint.settings)
            shutil.copytree(whole, folder, copy_function=shutil.move, dirs_exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write {folder}: {error.strerror or error}.") from None
    return "int8" if scheme else "full"


def _refuse_inexpressible(s: Settings) -> None:
    obstacles = {
        f"{s.attention} attention": s.attention != "dense",
        "reversible layers": s.reversible,
        "heads whose widths do not add up to -dModel": s.heads * s.d_head != s.d_model,
        "hybrid positions in a post-norm stack": s.positions == "hybrid" and s.norm == "post",
        "a pre-norm stack without its final norm": s.norm == "pre" and not s.final_norm,
    }
    if found := [name for name, present in obstacles.items() if present]:
        raise UserError(f"CTranslate2 cannot express {' or '.join(found)}. `transept quantize` serves every model.")


def _specification(model: Transformer, checkpoint: Checkpoint, scheme: Scheme | None) -> Any:
    try:
        from ctranslate2 import specs
        from ctranslate2.specs.attention_spec import MultiHeadAttentionSpec
    except ImportError:
        raise UserError("Export needs CTranslate2: pip install ctranslate2") from None
    s = checkpoint.settings
    activation = specs.Activation[{"relu": "RELU", "gelu": "GELU", "quickgelu": "GELUSigmoid"}[s.activation]]
    # CTranslate2 ignores the table of positions if the first layer is rotary, so hybrid gets an idle layer before it.
    idle = int(s.positions == "hybrid")
    depths = s.encoder_layers + idle, s.decoder_layers + idle
    spec = specs.TransformerSpec.from_config(depths, s.heads, pre_norm=s.norm == "pre", activation=activation)

    def fill(theirs: Any, ours: Any) -> None:
        if isinstance(ours, torch.nn.LayerNorm):
            theirs.gamma, theirs.beta = ours.weight.numpy(), ours.bias.numpy()
            return
        weight: Tensor = ours.weight
        if scheme:  # our own integers, so that a model trained for them keeps them
            weight, ranges = quantize_weight(weight, scheme)
            theirs.weight_scale = (largest(scheme.weight_bits) / ranges[:, 0]).expand(len(weight)).contiguous().numpy()
        theirs.weight = weight.numpy()
        if getattr(ours, "bias", None) is not None:
            theirs.bias = ours.bias.numpy()

    fill(spec.encoder.embeddings[0], model.source_embeddings.tokens)
    fill(spec.decoder.embeddings, model.target_embeddings.tokens)
    fill(spec.decoder.projection, model.output.projection)
    for theirs, embeddings, stack in (
        (spec.encoder, model.source_embeddings, model.encoder),
        (spec.decoder, model.target_embeddings, model.decoder),
    ):
        # Always our own table: CTranslate2's sinusoids start elsewhere and have other wavelengths.
        positions = torch.arange(s.max_positions)
        table = embeddings.positions(positions) if embeddings.positions else torch.zeros(len(positions), s.d_model)
        theirs.position_encodings.encodings, theirs.scale_embeddings = table.contiguous().numpy(), s.scale_embeddings
        if s.norm == "pre":
            fill(theirs.layer_norm, stack.norm)
        if idle:
            _fill_idle_layer(theirs.layer[0], s, fill)
        for their_layer, layer in zip(theirs.layer[idle:], stack.each_layer()):
            if s.positions in ROTARY:
                their_layer.self_attention = MultiHeadAttentionSpec(True, rotary_dim=0, rotary_interleave=False)
            _fill_layer(their_layer, layer, fill)
    spec.config.add_source_eos, spec.config.layer_norm_epsilon = True, 1e-5
    spec.config.decoder_start_token = checkpoint.tokenizers[1].pieces[checkpoint.tokenizers[1].bos_id]
    spec.register_source_vocabulary(checkpoint.tokenizers[0].pieces)
    spec.register_target_vocabulary(checkpoint.tokenizers[1].pieces)
    spec.validate()
    spec.optimize()
    return spec


def _fill_layer(theirs: Any, ours: Any, fill: Callable[[Any, Any], None]) -> None:
    fill(theirs.self_attention.layer_norm, ours.attention_norm)
    fill(theirs.self_attention.linear[0], ours.attention.query_key_value)
    fill(theirs.self_attention.linear[1], ours.attention.output)
    fill(theirs.ffn.layer_norm, ours.feed_forward_norm)
    fill(theirs.ffn.linear_0, ours.feed_forward.expand)
    fill(theirs.ffn.linear_1, ours.feed_forward.contract)
    if cross := ours.cross_attention:
        fill(theirs.attention.layer_norm, ours.cross_norm)
        for their_linear, linear in zip(theirs.attention.linear, (cross.query, cross.key_value, cross.output)):
            fill(their_linear, linear)


def _fill_idle_layer(theirs: Any, s: Settings, fill: Callable[[Any, Any], None]) -> None:
    """A pre-norm layer that adds zero to its input, with heads one wide so that it costs little."""
    from ctranslate2.specs.attention_spec import MultiHeadAttentionSpec

    cross = hasattr(theirs, "attention")
    theirs.self_attention = MultiHeadAttentionSpec(True, head_dim=1)
    if cross:
        theirs.attention = MultiHeadAttentionSpec(head_dim=1)
    with Unfilled():
        narrow = replace(s, d_head=1, d_ff=s.heads, positions="none", local_init=False)
        ours = Layer(ModelConfig.of(narrow), causal=cross, cross=cross)
    for weight in ours.requires_grad_(False).parameters():
        weight.zero_()
    _fill_layer(theirs, ours, fill)


def _write_tokenizing(folder: Path, tokenizers: list[Tokenizer], s: Settings) -> None:
    for side, tokenizer in zip(("source", "target"), tokenizers):
        if isinstance(tokenizer, SubwordTokenizer):
            (folder / f"{side}.spm").write_bytes(tokenizer.model)
    kind = tokenizers[0].kind
    if kind == "word":  # that module needs only spaCy
        shutil.copyfile(words.__file__, folder / "words.py")
    source, target = (tokenizer.state.get("language") for tokenizer in tokenizers)  # spaCy's codes
    imports, setup, split, join = (part.format(source=source, target=target) for part in _TOKENIZING[kind])
    parts = {"imports": imports, "setup": setup, "split": split, "join": join}
    example = _EXAMPLE.format(
        **parts, longest=s.max_length, ratio=s.max_output_ratio, no_unk=kind in ("subword", "byte")
    )
    (folder / "example.py").write_text(example, encoding="utf-8")
