"""The real libraries read what we write, and we read what they write. See CONTRIBUTING.md."""

import contextlib
import warnings

import numpy as np
import pytest

import jaxlowp as lp
from jaxlowp.checkpoint.pretrained import open_model
from jaxlowp.cli import main
from jaxlowp.llm import llama
from jaxlowp.llm.config import read_config
from jaxlowp.llm.generation import continuation
from jaxlowp.llm.loading import language_model
from jaxlowp.llm.text import Tokenizer

import tiny_families
import tiny_llama
from helpers import round_trip, sqnr

pytestmark = [pytest.mark.readers, pytest.mark.usefixtures("standard_promotion")]

LAYERS = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"vocab_size": 384, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = LAYERS | TOKENS | {"intermediate_size": 256, "num_key_value_heads": 4}
IMAGES = LAYERS | {"intermediate_size": 256, "image_size": 16, "patch_size": 8}
BOTH_SIDES = {"d_model": 128} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 256}.items()
}
EXPERTS = TEXT | {"num_local_experts": 2, "num_experts_per_tok": 2}
SHARED = {"num_experts": 2, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}
TOWER = {"depth": 1, "hidden_size": 128, "intermediate_size": 200, "num_heads": 4}
SPEECH = {"num_mel_bins": 8, "max_source_positions": 8, "decoder_start_token_id": 1}
MODELS = {
    "LlamaForCausalLM": TEXT | {"tie_word_embeddings": True},
    "Phi3ForCausalLM": TEXT,
    "GPTNeoXForCausalLM": TEXT,
    "OPTForCausalLM": TEXT | {"ffn_dim": 256, "word_embed_proj_dim": 64},
    "BertForMaskedLM": TEXT,
    "RobertaForMaskedLM": TEXT,
    "ModernBertForMaskedLM": TEXT | {"cls_token_id": 1, "sep_token_id": 2},
    "FalconForCausalLM": LAYERS | TOKENS,
    "MambaForCausalLM": LAYERS | TOKENS,
    "DistilBertForMaskedLM": TOKENS | {"dim": 128, "n_layers": 1, "n_heads": 4, "hidden_dim": 256},
    "BartForConditionalGeneration": TOKENS | BOTH_SIDES,
    "T5ForConditionalGeneration": TOKENS | {"d_model": 128, "d_ff": 256, "num_layers": 1},
    "WhisperForConditionalGeneration": TOKENS | BOTH_SIDES | SPEECH,
    "ViTForImageClassification": IMAGES | {"num_labels": 32},
    "MixtralForCausalLM": EXPERTS,
    "Qwen2MoeForCausalLM": TEXT | SHARED | {"num_experts_per_tok": 2},
    "GraniteMoeForCausalLM": EXPERTS,
    "GptOssForCausalLM": EXPERTS | {"head_dim": 32},
    "LlavaForConditionalGeneration": {
        "text_config": TEXT,
        "vision_config": IMAGES,
        "image_token_index": 3,
    },
    "Qwen2_5_VLForConditionalGeneration": {
        "text_config": TEXT | ROPE,
        "vision_config": TOWER | {"out_hidden_size": 128},
    },
}
IN_EVERY_SCHEME = "LlamaForCausalLM", "MixtralForCausalLM", "T5ForConditionalGeneration"
FAILING = {
    "MixtralForCausalLM": ["nvfp4", "mxfp8", "fp8_block"],
    "Qwen2MoeForCausalLM": ["nvfp4"],
    **dict.fromkeys(
        [
            "T5ForConditionalGeneration",
            "ModernBertForMaskedLM",
            "FalconForCausalLM",
            "MambaForCausalLM",
        ],
        ("nvfp4", "mxfp4", "int8", "int4"),
    ),
}
SCHEMES = ["nvfp4", "mxfp4", "mxfp8", "fp8", "fp8_block", "int8", "int4"]


def create(name, folder):
    import torch
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class.from_dict(MODELS[name])).to(torch.bfloat16).eval()
    model.save_pretrained(folder)
    return model


def logits(model):
    import torch

    name, ids = type(model).__name__, torch.arange(4, 20)[None]
    noise = torch.randn(768, generator=torch.Generator().manual_seed(0)).to(torch.bfloat16)
    inputs = {"input_ids": ids}
    if name.startswith("Whisper"):
        inputs = {"input_features": noise[:128].reshape(1, 8, 16)}
    if name.startswith("ViT"):
        inputs = {"pixel_values": noise.reshape(1, 3, 16, 16)}
    if name.startswith("Llava"):
        inputs = {"input_ids": torch.where(ids < 8, 3, ids)}
        inputs["pixel_values"] = noise.reshape(1, 3, 16, 16)
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    with torch.no_grad():
        return model(**inputs).logits.float().numpy()


def load(kind, folder):
    model, info = kind.from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"]
    assert not info["unexpected_keys"]
    return model


def assert_same_model(model, folder, scratch):
    """The reader computes just what it does from the weights as we decode them."""
    weights = lp.load_pretrained(folder)
    assert any(isinstance(w, lp.QuantizedArray) for w in weights.values())
    lp.save_pretrained(scratch, lp.dequantize_tree(weights, "bfloat16"), model.config.to_dict())
    got, want = (logits(load(type(model), path)) for path in (folder, scratch))
    np.testing.assert_array_equal(got, want)
    assert 0 < np.linalg.norm(got - logits(model)) < 0.5 * np.linalg.norm(want)


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        (n, s)
        for n in MODELS
        for s in (SCHEMES if n in IN_EVERY_SCHEME else ["nvfp4", "int4", "fp8"])
    ],
)
def test_plain_from_pretrained(tmp_path, capsys, name, scheme):
    model, out = create(name, tmp_path / "in"), tmp_path / "out"
    assert main(["quantize", str(tmp_path / "in"), "--scheme", scheme, "-o", str(out)]) == 0
    fails = scheme in FAILING.get(name, [])
    assert ("warning: transformers" in capsys.readouterr().err) == fails
    # Where we warn, the reader must really fail.
    failure = pytest.raises((AssertionError, AttributeError, RuntimeError))
    with failure if fails else contextlib.nullcontext():
        assert_same_model(model, out, tmp_path / "floats")


@pytest.mark.parametrize(
    ("name", "scheme", "skip"),
    [
        ("LlamaForCausalLM", "int8", r"layers\.0\.mlp|1.*o_proj"),
        ("WhisperForConditionalGeneration", "int8", r"\.encoder\."),
        ("MixtralForCausalLM", "fp8", r"layers\.0.*experts\.1\.w2"),
    ],
)
def test_skipped_layers(tmp_path, name, scheme, skip):
    model, words = create(name, tmp_path / "in"), ["--scheme", scheme, "--skip", skip]
    assert main(["quantize", str(tmp_path / "in"), "-o", str(tmp_path / "out"), *words]) == 0
    assert_same_model(model, tmp_path / "out", tmp_path / "floats")


def test_the_body_loads_without_its_head(tmp_path):
    import transformers

    create("BertForMaskedLM", tmp_path / "in")
    assert main(["quantize", str(tmp_path / "in"), "--scheme", "int8", "-o", f"{tmp_path}/o"]) == 0
    options = {"add_pooling_layer": False, "output_loading_info": True}
    assert not transformers.AutoModel.from_pretrained(tmp_path / "o", **options)[1]["missing_keys"]


@pytest.mark.parametrize("options", ["--bits 6", "--scheme int4 --embedding fp8"])
def test_mixtures_and_tables_that_the_command_writes(tmp_path, options):
    import transformers

    folder = tiny_families.write(tmp_path / "in", "qwen2", max_position_embeddings=32)
    assert main(["quantize", str(folder), *options.split(), "-o", str(tmp_path / "out")]) == 0
    weights, ours = (
        lp.load_pretrained(tmp_path / "out"),
        language_model(open_model(tmp_path / "out")),
    )
    assert (
        len({w.scheme.element for w in weights.values() if isinstance(w, lp.QuantizedArray)}) == 2
    )
    got = logits(load(transformers.Qwen2ForCausalLM, tmp_path / "out"))
    want = llama.logits(ours.config, lp.dequantize_tree(weights), np.arange(4, 20)[None])
    np.testing.assert_allclose(got, want, atol=2e-4)


def test_a_gguf_files_rotary_divisors_mean_the_same_in_a_folder(tmp_path):
    import transformers

    file = tiny_families.ship(folder := tiny_families.write(tmp_path / "in"))
    lp.save_pretrained(tmp_path / "out", lp.load_pretrained(file), open_model(file).config)
    got, want = (logits(load(transformers.LlamaForCausalLM, f)) for f in (tmp_path / "out", folder))
    np.testing.assert_allclose(got, want, atol=2e-4)


def test_save_pretrained_with_a_mixture(tmp_path):
    model = create("LlavaForConditionalGeneration", tmp_path / "in")
    offset = lp.Scheme("uint4", 64, scale_format="bfloat16", zero_point=True)
    rules = {"vision.*fc1": "mxfp8", r"language.*\.1\.mlp": offset, "language.*_proj": "mxfp4"}
    with warnings.catch_warnings(action="error", category=UserWarning):
        weights = lp.load_pretrained(tmp_path / "in", rules=rules)
        lp.save_pretrained(tmp_path / "out", weights, model.config.to_dict())
    assert_same_model(model, tmp_path / "out", tmp_path / "floats")


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("shape", [(300, 128), (10, 96), (7, 33)])
def test_we_read_what_bitsandbytes_decodes(tmp_path, shape, nested):
    import bitsandbytes.functional as bnb
    import safetensors.torch
    import torch

    w = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    packed, state = bnb.quantize_4bit(w, quant_type="nf4", compress_statistics=nested)
    tensors = {f"m.weight.{name}": x for name, x in state.as_dict(packed=True).items()}
    safetensors.torch.save_file({"m.weight": packed, **tensors}, tmp_path / "model.safetensors")
    settings = '{"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "nf4"}'
    (tmp_path / "config.json").write_text(f'{{"quantization_config": {settings}}}')
    state.shape = torch.Size([1, w.numel()])  # its CPU kernel misreads blocks that cross rows
    want = bnb.dequantize_4bit(packed, state).numpy().reshape(shape)
    np.testing.assert_array_equal(np.asarray(lp.load_pretrained(tmp_path)["m.weight"]), want)


STRETCHED = {"rope_theta": 5e3, "factor": 4.0, "original_max_position_embeddings": 32}
BLENDED = STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Llama", {"tie_word_embeddings": True}),
        ("Llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": BLENDED}),
        ("Llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 99.0, "factor": 2.0}}),
        ("Mistral", {"sliding_window": 5, "head_dim": 16}),
        ("Qwen2", {"rms_norm_eps": 0.01}),
        ("Qwen3", {}),
    ],
)
def test_our_forward_pass(tmp_path, family, options):
    import torch
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, f"{family}ForCausalLM")
    model = kind(kind.config_class(**TEXT | {"num_key_value_heads": 2} | options)).eval()
    for parameter in model.parameters():  # or biases would be zero, and norms one
        parameter.data += torch.randn_like(parameter) / 8
    model.save_pretrained(tmp_path)
    ours, ids = language_model(open_model(tmp_path)), np.arange(4, 20)[None]
    got = llama.logits(ours.config, lp.load_pretrained(tmp_path), ids)
    np.testing.assert_allclose(got, logits(model), atol=2e-4)
    want = model.generate(torch.tensor(ids), max_new_tokens=8, do_sample=False, eos_token_id=None)
    assert [step[0] for step in continuation(ours, ids, 8, 0, 0)] == want[0, 16:].tolist()


@pytest.mark.parametrize("scheme", ["int8", "fp8", "nvfp4"])
def test_transformers_quantizes_the_activations(tmp_path, scheme):
    import torch
    import transformers

    tiny_llama.write(tmp_path / "in")
    words = ["quantize", str(tmp_path / "in"), "--scheme", scheme, "-o", str(tmp_path / "out")]
    words += ["--calibrate", str(tiny_llama.TEXT)] * (scheme == "nvfp4")
    assert main([*words, "--activations"]) == 0
    model = load(transformers.LlamaForCausalLM, tmp_path / "out")
    ids = np.int64([list(tiny_llama.TEXT.read_bytes()[500:532])])
    body, name = model.model, "model.layers.0.self_attn.q_proj.weight"
    with torch.no_grad():
        model(torch.tensor(ids))
        x = body.layers[0].input_layernorm(body.embed_tokens(torch.tensor(ids)))
        got, x = body.layers[0].self_attn.q_proj(x).float().numpy(), x.float().numpy()
    w = np.asarray(lp.load_pretrained(tmp_path / "out")[name]).astype(np.float32)
    # It is as far from the product of float inputs as rounding them in that scheme takes it.
    assert sqnr(x @ w.T, got) == pytest.approx(sqnr(x @ w.T, round_trip(x, scheme) @ w.T), abs=3)
    if scheme == "nvfp4":
        scale = body.layers[0].self_attn.q_proj.input_global_scale.item()
        assert 0.5 < scale * np.abs(x).max() / (448 * 6) < 1.01


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_absent_keys_get_transformers_defaults(family):
    import transformers

    given = {"num_attention_heads": 64}
    whole = transformers.AutoConfig.for_model(family, **given).to_dict()
    assert read_config({"model_type": family} | given) == read_config(whole)


def test_the_options_that_transformers_writes_are_known(tmp_path):
    import transformers

    for settings in [
        transformers.GPTQConfig(4),
        transformers.AwqConfig(),
        transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
        transformers.FineGrainedFP8Config(),
        transformers.FbgemmFp8Config(),
        transformers.Mxfp4Config(),
        transformers.CompressedTensorsConfig(
            {"W4A16": ["a"], "NVFP4": ["b"]}, "pack-quantized", "compressed"
        ),
    ]:
        lp.save_pretrained(tmp_path, {"w": np.ones(2, "f4")}, {})
        transformers.LlamaConfig(quantization_config=settings).save_pretrained(tmp_path)
        assert list(lp.load_pretrained(tmp_path)) == ["w"]


def test_a_chat_has_the_tokens_that_transformers_gives_it(tmp_path):
    import transformers

    tiny_llama.write(tmp_path)
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "tokenizer.json"))
    theirs.bos_token, theirs.chat_template = (
        "a",
        """{{ bos_token }}{{ pad_token }}
    {% for m in messages %}
        {% generation %}{{ m | tojson }}{% endgeneration %} {{ tools }} {{ documents }}
    {% endfor %}{{ add_generation_prompt }}
""",
    )
    theirs.save_pretrained(tmp_path)
    message = {"role": "user", "content": " <é> "}
    want = theirs.apply_chat_template([message], add_generation_prompt=True)["input_ids"]
    assert Tokenizer(language_model(open_model(tmp_path))).encode_chat(" <é> ") == want
