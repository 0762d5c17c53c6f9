"""Writes an imported decoder as a GGUF file, under the names and conventions that llama.cpp has for its family."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from transept.core.checkpoint.format import Checkpoint
from transept.core.checkpoint.integers import float_matrix
from transept.core.checkpoint.overwrite import refuse_overwrite
from transept.core.checkpoint.paths import checkpoint_path
from transept.core.checkpoint.shipping import export_scheme
from transept.core.description import Description
from transept.core.engine.model import parts_of
from transept.core.engine.positions import rotary_frequencies
from transept.core.errors import UserError
from transept.core.runtime.files import staged
from transept.core.runtime.log import log
from transept.core.text.imported import DEFINITION, ImportedTokenizer
from transept.core.text.prompted import PromptedTokenizer

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gemma2": "gemma2"}
ARCHITECTURES |= {"gemma3_text": "gemma3", "hunyuan_v1_dense": "hunyuan-dense"}
_NAMES = {
    "embeddings.tokens": "token_embd",
    "stack.norm": "output_norm",
    "output.projection": "output",
    "attention_norm": "attn_norm",
    "attention.query_key_value": "attn_q attn_k attn_v",
    "attention.output": "attn_output",
    "attention.query_norm": "attn_q_norm",
    "attention.key_norm": "attn_k_norm",
    "attention_output_norm": "post_attention_norm",
    "feed_forward_norm": "ffn_norm",
    "feed_forward.expand": "ffn_gate ffn_up",
    "feed_forward.contract": "ffn_down",
    "feed_forward_output_norm": "post_ffw_norm",
}
_WINDOWS = {"gemma2": "sf", "gemma3": "sssssf"}  # llama.cpp gives the other families none
# Its names for the ways of cutting text before byte-level BPE, by what tells each from those after it.
_SPLITTERS = {
    "一-龥": "hunyuan-dense",
    "p{Lu}": "tekken",
    "p{N}{1,3}": "llama-bpe",
    "(?i:": "qwen2",
    "Digits": "smollm",
}
_Q8_BLOCK = 32


def export_gguf(model: str | Path, output: str | Path, *, mode: str | None = None) -> str:
    """Write a language model, or a translator that is one, for llama.cpp. Returns the mode: full, or int8 for Q8_0."""
    try:
        import gguf
    except ImportError:
        raise UserError("Writing GGUF needs its library: pip install gguf") from None
    checkpoint, output = Checkpoint.load(model), Path(output).expanduser()
    refuse_overwrite(output, checkpoint_path(model))
    d, tokenizer = checkpoint.description, checkpoint.tokenizers[-1]
    if not (architecture := ARCHITECTURES.get(d.family)) or not isinstance(tokenizer, ImportedTokenizer):
        raise UserError("GGUF is for models that were imported from Llama, Mistral, Qwen, Gemma or Hunyuan.")
    _refuse_inexpressible(d, architecture)
    is_integer = export_scheme(d, mode) is not None
    with staged(output) as path:
        writer = gguf.GGUFWriter(path, architecture, use_temp_file=True)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_shape(writer, d, architecture)
        _add_tokenizer(writer, tokenizer)
        for name, tensor in _tensors(checkpoint, architecture):
            kind = "BF16" if tensor.dtype == torch.bfloat16 and tensor.ndim == 2 else "F32"
            kind = "Q8_0" if is_integer and tensor.ndim == 2 and tensor.shape[1] % _Q8_BLOCK == 0 else kind
            stored = gguf.GGMLQuantizationType[kind]
            writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), stored), raw_dtype=stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        path.replace(output)
    if isinstance(source := checkpoint.tokenizers[0], PromptedTokenizer):
        log.info(f"In llama.cpp, its whole prompt is {source.shown_prompt()!r}.")
    return "int8" if is_integer else "full"


def _refuse_inexpressible(d: Description, architecture: str) -> None:
    """llama.cpp takes these from the architecture's name or from its own defaults, and not from the file."""
    pattern = _WINDOWS.get(architecture, "f")
    windows = [0 < d.for_layer(i).sliding_window < d.max_positions for i in range(d.decoder_layers)]
    expected = [
        pattern[i % len(pattern)] == "s" and 0 < d.sliding_window < d.max_positions for i in range(len(windows))
    ]
    is_27b = (architecture, d.decoder_layers) in (("gemma2", 46), ("gemma3", 62))  # by which it chooses the scale
    if not math.isclose(d.score_scale, math.sqrt(d.d_head * d.heads / d.d_model) if is_27b else 1):
        raise UserError("llama.cpp would scale this model's attention in another way.")
    if windows != expected:
        raise UserError("llama.cpp would give other layers of this model a sliding window.")
    if d.activation != ("gelu_tanh" if architecture.startswith("gemma") else "silu"):
        raise UserError(f"llama.cpp would give this model another activation than its {d.activation}.")
    usual_gain = math.isclose(d.rotary_gain, 1 + 0.1 * math.log(max(1, d.rotary_factor)), rel_tol=1e-4)
    if d.rotary_scaling == "yarn" and not (usual_gain and (d.rotary_slow_turns, d.rotary_fast_turns) == (1, 32)):
        raise UserError("llama.cpp would stretch this model's positions with YaRN's usual numbers, not with its own.")


def _add_shape(writer: Any, d: Description, architecture: str) -> None:
    writer.add_block_count(d.decoder_layers)
    writer.add_context_length(d.max_positions)
    writer.add_embedding_length(d.d_model)
    writer.add_feed_forward_length(d.d_ff)
    writer.add_head_count(d.heads)
    writer.add_head_count_kv(d.key_value_heads)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(d.d_head)
    writer.add_layer_norm_rms_eps(d.norm_eps)
    writer.add_rope_freq_base(d.rotary_base)
    optional = {"attention.sliding_window": d.sliding_window} if architecture in _WINDOWS else {}
    numbers = {"attn_logit_softcapping": d.score_cap, "final_logit_softcapping": d.logit_cap}
    numbers["rope.freq_base_swa"] = d.sliding_rotary_base
    if d.rotary_scaling in ("linear", "yarn"):
        writer.add_string(f"{architecture}.rope.scaling.type", d.rotary_scaling)
        numbers["rope.scaling.factor"] = d.rotary_factor
        optional["rope.scaling.original_context_length"] = d.rotary_original
    for values, add in ((optional, writer.add_uint32), (numbers, writer.add_float32)):
        for key in filter(values.__getitem__, values):
            add(f"{architecture}.{key}", values[key])


def _add_tokenizer(writer: Any, tokenizer: ImportedTokenizer) -> None:
    from gguf import TokenType

    definition, pieces, state = json.loads(tokenizer.files[DEFINITION]), list(tokenizer.pieces), tokenizer.state
    model, added = definition["model"], {token["id"] for token in definition["added_tokens"]}
    cutting = json.dumps([definition["normalizer"], definition["pre_tokenizer"]], ensure_ascii=False)
    if model["type"] != "BPE" or not (model.get("byte_fallback") or "ByteLevel" in cutting):
        raise UserError("llama.cpp has no tokenizer like this model's.")
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    known, controls = {*model["vocab"].values(), *added}, set(state["controls"].values())
    types = [TokenType.NORMAL if token in known else TokenType.UNUSED for token in range(len(pieces))]
    for token in filter(range(len(pieces)).__contains__, added):
        types[token] = TokenType.CONTROL if token in controls else TokenType.USER_DEFINED
    if model.get("byte_fallback"):  # SentencePiece's kind, which merges by the score of the result
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        types = [
            TokenType.BYTE if piece.startswith("<0x") and len(piece) == 6 else own for piece, own in zip(pieces, types)
        ]
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(piece, len(merges))) for piece in pieces])
        writer.add_add_space_prefix(pieces[tokenizer.encode(["a"])[0][0]].startswith("▁"))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(next((name for mark, name in _SPLITTERS.items() if mark in cutting), "gpt-2"))
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list([piece if token in known else f"[PAD{token}]" for token, piece in enumerate(pieces)])
    writer.add_token_types(types)
    writer.add_bos_token_id([*state["opening"], tokenizer.bos_id][0])
    writer.add_add_bos_token(bool(state["opening"]))
    # llama.cpp stops at any of these three: the ends of a text, of a turn and of a message.
    ends = sorted(state["ends"], key=lambda token: token != tokenizer.eos_id)
    for add, token in zip((writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), ends):
        add(token)
    if tokenizer.chat:
        writer.add_chat_template(tokenizer.chat.source)


def _tensors(checkpoint: Checkpoint, architecture: str) -> Iterator[tuple[str, Tensor]]:
    d = checkpoint.description
    if d.rotary_scaling == "llama3":
        plain = rotary_frequencies(replace(d, rotary_scaling="none"), d.d_head)
        yield "rope_freqs.weight", torch.from_numpy(np.float32(plain / rotary_frequencies(d, d.d_head)))
    for ours, shape, is_matrix in parts_of(d):
        *layer, kind = ours.split(".")
        prefix, part = (f"blk.{layer[2]}.", layer[3:]) if layer[1] == "layers" else ("", layer)
        names = _NAMES[".".join(part)].split()
        if names == ["output"] and d.tie_embeddings:
            continue
        tensor = float_matrix(checkpoint, ours, shape) if is_matrix else checkpoint.weights[ours]
        heads = d.heads, d.key_value_heads, d.key_value_heads
        pieces = tensor.split([count * d.d_head for count in heads]) if len(names) == 3 else tensor.chunk(len(names))
        for name, piece in zip(names, pieces):
            if architecture == "llama" and name in ("attn_q", "attn_k"):  # there, neighbouring columns rotate together
                piece = piece.unflatten(0, (-1, 2, d.d_head // 2)).transpose(1, 2).flatten(0, 2)
            yield f"{prefix}{name}.{kind}", piece
