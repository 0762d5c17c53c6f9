"""A model's configuration can express the public families. Transformers is the oracle."""

import re
from dataclasses import replace

import pytest
import torch
from helpers import config_for, jitter

from transept.mt.model import Transformer

transformers = pytest.importorskip("transformers")

SIDES = {"encoder": "source", "decoder": "target"}
BART_SHAPE = {
    "vocab_size": 30, "d_model": 16, "max_position_embeddings": 49, "pad_token_id": 1, "decoder_start_token_id": 2,
    **{f"{side}_{key}": n for side in SIDES for key, n in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 24))},
}  # fmt: skip
# Our name for a part of a layer, and the names of the parts that are stacked to make it.
BART = {
    "attention.query_key_value": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "attention.output": "self_attn.out_proj",
    "attention_norm": "self_attn_layer_norm",
    "cross_attention.query": "encoder_attn.q_proj",
    "cross_attention.key_value": "encoder_attn.k_proj encoder_attn.v_proj",
    "cross_attention.output": "encoder_attn.out_proj",
    "cross_norm": "encoder_attn_layer_norm",
    "feed_forward.expand": "fc1",
    "feed_forward.contract": "fc2",
    "feed_forward_norm": "final_layer_norm",
}
T5 = {
    "attention.query_key_value": "0.SelfAttention.q 0.SelfAttention.k 0.SelfAttention.v",
    "attention.output": "0.SelfAttention.o",
    "attention_norm": "0.layer_norm",
    "cross_attention.query": "1.EncDecAttention.q",
    "cross_attention.key_value": "1.EncDecAttention.k 1.EncDecAttention.v",
    "cross_attention.output": "1.EncDecAttention.o",
    "cross_norm": "1.layer_norm",
    "feed_forward.expand": "{last}.DenseReluDense.wi_0 {last}.DenseReluDense.wi_1",
    "feed_forward.contract": "{last}.DenseReluDense.wo",
    "feed_forward_norm": "{last}.layer_norm",
}


def assert_same_logits(theirs, config, layer_prefix, parts, others):
    """`others` gives their tensor for a name outside the layers."""
    ours, weights = Transformer(replace(config, output_bias=False), 30, 30).eval(), theirs.eval().state_dict()
    for name, parameter in ours.named_parameters():
        found = re.fullmatch(r"(\w+)\.layers\.(\d)\.(.+)\.(weight|bias)", name)
        if found:
            side, number, part, kind = found.groups()
            names = parts[part].format(last=1 + (side == "decoder")).split()
            parameter.data = torch.cat([weights[f"{layer_prefix.format(side, number)}.{n}.{kind}"] for n in names])
        else:
            side = "encoder" if name.startswith(("source", "encoder")) else "decoder"
            parameter.data = theirs.get_input_embeddings().weight if "tokens" in name else others(side, name, weights)
    source, target = torch.randint(4, 30, (2, 40)), torch.randint(4, 30, (2, 35))
    mask = torch.arange(40) < torch.tensor([[40], [7]])
    expected = theirs(input_ids=source, attention_mask=mask, decoder_input_ids=target).logits
    torch.testing.assert_close(ours.output.projection(ours(source, mask, target)), expected, rtol=1e-4, atol=1e-4)


def test_t5():
    shape = {"vocab_size": 30, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    buckets = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}
    theirs = transformers.T5Config(feed_forward_proj="gated-gelu", **shape, **buckets)
    config = config_for(positions="none", attention_bias=False, scale_embeddings=False)
    config = replace(
        config,
        attention=replace(config.attention, scale_scores=False, distance_buckets=8, max_distance=20),
        activation="gelu_tanh", gated=True, feed_forward_bias=False, rms_norm=True,
        norm_eps=1e-6, output_scale=16**-0.5,
    )  # fmt: skip

    def others(side, name, weights):
        part = "final_layer_norm" if "norm" in name else "block.0.layer.0.SelfAttention.relative_attention_bias"
        return weights[f"{side}.{part}.weight"]

    assert_same_logits(jitter(transformers.T5ForConditionalGeneration(theirs)), config, "{}.block.{}.layer", T5, others)


@pytest.mark.parametrize(
    ("family", "options", "settings", "fields"),
    [
        (
            "Bart",
            {},
            {"norm": "post", "positions": "learned"},
            {"activation": "gelu", "embedding_norm": True, "scale_embeddings": False},
        ),
        ("M2M100", {}, {}, {"sinusoid_layout": "fairseq", "first_sinusoid": 2}),
        (
            "Marian",
            {"activation_function": "swish", "scale_embedding": True},
            {"norm": "post"},
            {"activation": "silu", "sinusoid_layout": "marian"},
        ),
    ],
)
def test_the_relatives_of_bart(family, options, settings, fields):
    theirs = transformers.AutoModelForSeq2SeqLM.from_config(
        getattr(transformers, f"{family}Config")(**BART_SHAPE, **options)
    )
    for name, module in theirs.named_modules():
        if name.endswith(("proj", "norm", "layernorm_embedding", "fc1", "fc2")):
            jitter(module)

    def others(side, name, weights):
        if "positions" in name:
            return weights[f"model.{side}.embed_positions.weight"][2:]
        part = "layernorm_embedding" if "embeddings" in name else "layer_norm"
        return weights[f"model.{side}.{part}.{name.rpartition('.')[2]}"]

    assert_same_logits(theirs, replace(config_for(**settings), **fields), "model.{}.layers.{}", BART, others)
