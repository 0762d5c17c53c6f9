"""Decoder-only models compute what Transformers computes, and read the prompts that it would write."""

# ruff: noqa: F811

import json
import shutil
from pathlib import Path

import pytest
import torch
from public_decoders import DECODERS, llms, transformers  # noqa: F401
from public_models import sentences

from transept import lm, mt
from transept.core.checkpoint.format import Checkpoint
from transept.core.checkpoint.inference import plain_model
from transept.core.checkpoint.origin import read_origin
from transept.core.engine.requests import Request, SearchOptions, complete
from transept.core.errors import UserError
from transept.core.quantization.probing import SAMPLE_TOKENS
from transept.core.text.chat import ChatTemplate
from transept.core.transformer.decoder import Decoder
from transept.lm.model import build_model
from transept.mt.calibration import calibration_sample

TEXT = "the dog  runs.\n\n\t東京 🙂<|end|>a " + " ".join(sentences(4))
SPECIALS = "a</s><|end|>\n<|start|>system <s> <think> \ufdd11\ufdd1 b"
CHATS = [name for name in DECODERS if name not in ("base-llama", "translategemma")]


def changed(folder, name, file="config.json", **changes):
    shutil.copytree(folder, name)
    path = Path(name) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return name


def prompt_of(tokenizer, text):
    return [*tokenizer.framed(tokenizer.encode([text])[0]), tokenizer.eos_id]


@pytest.mark.parametrize("name", DECODERS)
def test_it_has_their_tokens_logits_and_continuation(llms, name):
    (model, tokenizer), checkpoint = llms.theirs(name), Checkpoint.load(llms.ours(name))
    (own,) = checkpoint.tokenizers
    tokens = torch.tensor([own.framed(own.encode([TEXT])[0])])
    assert tokens[0].tolist() == tokenizer(TEXT)["input_ids"]
    assert checkpoint.weights["stack.layers.0.attention.query_key_value.weight"].dtype == torch.bfloat16
    ours = plain_model(checkpoint, build_model)
    torch.testing.assert_close(ours.output.logits(ours(tokens)[0]), model(tokens).logits, rtol=1e-4, atol=1e-4)
    prompt = tokenizer("the dog", return_tensors="pt")["input_ids"]
    whole = model.generate(prompt, max_new_tokens=12, suppress_tokens=own.banned or None)[0].tolist()
    expected = own.decode([token for token in whole[len(own.opening) :] if token not in own.end_ids])
    assert "the dog" + lm.LanguageModel.load(llms.ours(name)).generate("the dog", 12) == expected


@pytest.mark.parametrize("name", ["mistral", "gemma2", "gemma3", "hunyuan"])
@pytest.mark.parametrize(("engine", "beam"), [("auto", 1), ("auto", 3), ("eager", 1), ("eager", 3), ("graph", 1)])
def test_every_search_gives_their_log_probabilities(llms, name, engine, beam):
    translator = mt.Translator.load(llms.translator(name), engine=engine, device="cpu")
    prompts = [prompt_of(translator.source_tokenizer, line) for line in ("a dog", "a cat", "the man runs")]
    found = complete(translator.engine, [Request(prompt, 9, SearchOptions(beam=beam)) for prompt in prompts])
    for prompt, (best, *_) in zip(prompts, found):
        written = torch.tensor([*best.tokens, translator.target_tokenizer.eos_id])
        logits = llms.theirs(name)[0](torch.tensor([prompt + best.tokens])).logits[0, len(prompt) - 1 :]
        assert best.log_probs == pytest.approx(logits.log_softmax(1).gather(1, written[:, None])[:, 0], abs=1e-3)


@pytest.mark.parametrize("name", CHATS)
def test_a_pair_has_the_tokens_of_their_chat(llms, name):
    theirs, (source, target) = llms.theirs(name)[1], Checkpoint.load(llms.translator(name)).tokenizers
    for text in ("the dog runs.", "東京 🙂, {text}"):
        asked = [
            {"role": "user", "content": f"Translate from English into French. Write only the translation.\n\n{text}"}
        ]
        written = theirs.apply_chat_template(asked, tokenize=False, add_generation_prompt=True, enable_thinking=False)
        prompt, (answer,) = prompt_of(source, text), target.encode(["le chien"])
        assert prompt == theirs(written, add_special_tokens=False)["input_ids"]
        rest = " le chien</s>" if name == "mistral" else "le chien<|end|>"
        assert [*prompt, *answer, target.eos_id] == theirs(written + rest, add_special_tokens=False)["input_ids"]
        assert target.decode(answer) == "le chien"


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "base-llama"])
def test_a_users_text_never_becomes_a_special_token(llms, name):
    source, target = Checkpoint.load(llms.translator(name)).tokenizers
    controls = set(source.state["controls"].values())
    assert len(controls) >= (4 if name == "base-llama" else 6)

    def among(tokens):
        return [token for token in tokens if token in controls]

    assert among(prompt_of(source, SPECIALS)) == among(prompt_of(source, "a"))
    for tokenizer in (source, target):
        (tokens,) = tokenizer.encode([SPECIALS])
        assert not among(tokens) and tokenizer.decode(tokens) == SPECIALS.replace("\ufdd1", "")
    if name != "base-llama":
        (own,) = Checkpoint.load(llms.ours(name)).tokenizers
        chats = ([{"role": "user", "content": text}] for text in (SPECIALS, "a"))
        assert len({tuple(among(own.guarded.encode_chat(own.chat.render(chat, True))[0])) for chat in chats}) == 1


@pytest.mark.parametrize(
    ("name", "folder", "languages", "given", "expected"),
    [
        ("base-llama", "m", ("en", "fr"), None, "<s>English: {text}\nFrench:"),
        ("base-llama", "m", ("de", "pt_br"), "{text}\\n{target} =", "<s>{text}\nPortuguese (Brazil) ="),
        ("mistral", "m", ("en", "fr"), "In {target}:", "<s>[INST] In French: {text} [/INST]"),
        ("translategemma", "m", ("English", "fra_Latn"), None, "user\nen to fr:\n{text}<|end|>"),
        ("hunyuan", "HY-MT1.5-1.8B", ("en", "fr"), None, "user\nTranslate the following segment into French, with"),
        ("hunyuan", "HY-MT1.5-1.8B", ("zh", "en"), None, "user\n将以下文本翻译为英语，"),
        ("qwen3", "LMT-60-0.6B", ("en", "de"), None, "German:\nEnglish: {text}\nGerman:<|end|>\n<|start|>assistant\n"),
        ("llama", "EuroLLM-9B-Instruct", ("en", "de"), None, "<|start|>system\n<|end|>\n<|start|>user\nTranslate the"),
    ],
)
def test_prompts(llms, name, folder, languages, given, expected):
    shutil.copytree(llms.folder(name), folder)
    mt.import_model(folder, "m.chkpt", source_lang=languages[0], target_lang=languages[1], task_prefix=given)
    prompt = Checkpoint.load("m.chkpt").tokenizers[0].shown_prompt()
    assert expected in prompt and ("<think>" not in prompt or folder == "m")


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__mro__[1].__subclasses__() }}",
        "{{ messages.append(1) }}",
        "{% include 'config.json' %}",
        "{{ 'a' * 10**10 }}",
        "{% for a in range(9999) %}{% for b in range(9999) %}text{% endfor %}{% endfor %}",
        "{{ raise_exception('Roles must alternate') }}",
    ],
)
def test_a_template_stays_in_its_sandbox(template):
    with pytest.raises(UserError, match="chat template failed"):
        ChatTemplate({"template": template, "variables": {}, "date": "2026-01-01"}, {}).render([], True)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"rope_parameters": {"rope_type": "proportional", "rope_theta": 9.0}}, "rope_type proportional"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"num_key_value_heads": 1}, "q_proj.weight is not the table"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("hunyuan", {"use_cla": True}, "use_cla"),
        ("qwen3", {"model_type": "qwen3_moe"}, "model_type qwen3_moe"),
    ],
)
def test_what_our_layers_cannot_compute_is_refused(llms, name, changes, message):
    with pytest.raises(UserError, match=message):
        lm.import_model(changed(llms.folder(name), "m", **changes), "m.chkpt")
    assert not Path("m.chkpt").exists()


@pytest.mark.parametrize("name", ["llama", "qwen2", "gemma2", "translategemma", "hunyuan"])
def test_it_goes_back_to_transformers(llms, name):
    mt.export_transformers(llms.translator(name), "out")
    back = transformers.AutoModelForCausalLM.from_pretrained("out", dtype=torch.float32, attn_implementation="eager")
    tokenizer, (model, theirs) = transformers.AutoTokenizer.from_pretrained("out"), llms.theirs(name)
    assert tokenizer(TEXT)["input_ids"] == theirs(TEXT)["input_ids"] and tokenizer.chat_template == theirs.chat_template
    tokens = torch.tensor([theirs(TEXT)["input_ids"]])
    torch.testing.assert_close(back(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3"])
def test_prompts_that_share_a_start_continue_as_they_would_alone_and_end_at_a_stop(llms, name):
    model = lm.LanguageModel.load(llms.ours(name), device="cpu")
    start = " ".join(sentences(20))[:300]
    prompts = [start, f"{start} dog", start[:40], "", f"{start} cat", start]
    alone = [model.generate(prompt, 40) for prompt in prompts]
    assert model.generate(prompts, 40) == alone
    stop = alone[0][-3:]
    assert model.generate(prompts, 40, stop=stop) == [text.partition(stop)[0] for text in alone]


@pytest.mark.parametrize("name", ["gemma2", "qwen2"])
def test_a_calibrated_decoder_scores_alike_in_both_engines(llms, name, monkeypatch):
    lm.quantize(llms.ours(name), "m.transept", weight_bits=6, activation_bits=7, data=TEXT)
    ours = lm.LanguageModel.load("m.transept", device="cpu").evaluate(TEXT)
    monkeypatch.setenv("TRANSEPT_NATIVE", "0")
    theirs = lm.LanguageModel.load("m.transept", device="cpu").evaluate(TEXT)
    exact = lm.LanguageModel.load(llms.ours(name), device="cpu").evaluate(TEXT)
    assert ours["tokens"] == theirs["tokens"] and ours["mode"] != theirs["mode"]
    assert ours["loss"] == pytest.approx(theirs["loss"], abs=0.05) == pytest.approx(exact["loss"], abs=0.15)


def test_a_translator_is_calibrated_on_its_answers_and_its_prompts_count_towards_the_sample(llms):
    path, pairs = llms.translator("llama"), list(zip(sentences(800), sentences(800, 1)))
    sample = calibration_sample(path, read_origin(path, "mt"), pairs, {})
    assert SAMPLE_TOKENS < sample.most_tokens < 2.5 * SAMPLE_TOKENS
    batch, (model, tokenizers) = next(sample.batches()), mt.load_module(path)
    hidden = batch.forward(model, *batch.inputs())
    for (text, answer), states in zip(batch.examples, hidden):
        assert tokenizers[1].decode(answer[1:]) in [target for _, target in pairs]
        alone = Decoder.forward(model, torch.tensor([text]))[0][0]
        torch.testing.assert_close(states[: len(answer)], alone[-len(answer) :], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["llama", "qwen3", "hunyuan"])
def test_llama_cpp_agrees_with_a_gguf(llms, name):
    import gguf

    lm.export_gguf(llms.ours(name), "m.gguf")
    (model, tokenizer), stored = llms.theirs(name), {own.name: own for own in gguf.GGUFReader("m.gguf").tensors}
    last = gguf.dequantize(stored["blk.1.ffn_up.weight"].data, stored["blk.1.ffn_up.weight"].tensor_type)
    assert torch.equal(torch.tensor(last), model.model.layers[1].mlp.up_proj.weight)
    llama = pytest.importorskip("llama_cpp").Llama("m.gguf", logits_all=True, verbose=False)
    tokens = tokenizer(text := " ".join(sentences(3)))["input_ids"]
    assert llama.tokenize(text.encode()) == tokens
    llama.eval(tokens)
    expected = model(torch.tensor([tokens])).logits[0]
    torch.testing.assert_close(
        torch.tensor(llama.scores[: len(tokens)]), expected, rtol=0, atol=0.05 * expected.std().item() + 0.05
    )


@pytest.mark.parametrize(("name", "lacking"), [("llama", "kvHeads"), ("gemma2", "sandwichNorm")])
def test_ctranslate2_gets_no_model_that_it_would_run_differently(llms, name, lacking):
    with pytest.raises(UserError, match=lacking):
        lm.export_ctranslate2(llms.ours(name), "out")
    assert not Path("out").exists()


def test_a_quantized_gguf_states_its_version_and_every_end_token(llms):
    import gguf

    lm.export_gguf(llms.ours("llama"), "m.gguf", mode="int8")
    fields = gguf.GGUFReader("m.gguf").fields
    assert fields["general.quantization_version"].contents() == gguf.GGML_QUANT_VERSION
    ends = {fields[f"tokenizer.ggml.{kind}_token_id"].contents() for kind in ("eos", "eot")}
    assert ends == set(llms.theirs("llama")[0].config.eos_token_id)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "relu"}, "activation"),
        ({"rope_parameters": DECODERS["qwen3"][3]["rope_parameters"] | {"attention_factor": 1.0}}, "YaRN"),
    ],
)
def test_llama_cpp_gets_no_model_that_it_would_run_differently(llms, changes, message):
    lm.import_model(changed(llms.folder("qwen3"), "m", **changes), "m.chkpt")
    with pytest.raises(UserError, match=message):
        lm.export_gguf("m.chkpt", "m.gguf")


def test_an_output_in_the_home_folder_leaves_nothing_elsewhere(llms, monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    monkeypatch.setenv("TRANSEPT_NATIVE", "0")  # or else the engine would be compiled again, into a new cache
    lm.import_model(llms.folder("llama"), "~/m.chkpt")
    lm.quantize("~/m.chkpt", "~/small.chkpt", target_size=1, data=TEXT)
    assert Path("home/small.chkpt").exists() and not Path("~").exists()


def test_a_shipped_model_beside_the_input_can_be_written_again(llms):
    shutil.copytree(llms.folder("llama"), "m")
    for _ in range(2):
        lm.import_model("m", "m/m.transept")
