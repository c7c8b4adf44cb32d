import json
import os
import re
import warnings

import jax
import numpy as np
import pytest
from jax import NamedSharding, P

import jaxlowp as lp
from jaxlowp.checkpoint import export

from helpers import ASYMMETRIC, assert_same, assert_trees_equal, normal


@pytest.fixture
def sharded(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 100)
    w = normal(8, 192)
    schemes = ["int4", "mxfp4", ASYMMETRIC, lp.Scheme("int8", "tensor", zero_point=True)]
    weights = {f"{i}.weight": lp.quantize(w, scheme) for i, scheme in enumerate(schemes)}
    weights["naïve/t"] = w.T
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.warns(UserWarning, match="Marlin"):
        lp.save_pretrained(tmp_path, weights, {"model_type": "llama"})
    return weights


@pytest.mark.slow
def test_shards_and_mixed_schemes(tmp_path, sharded):
    loaded = lp.load_pretrained(tmp_path)
    assert list(loaded) == list(sharded)
    for name, weight in lp.dequantize_tree(loaded, np.float32).items():
        assert_same(weight, sharded[name])
    lp.save_pretrained(tmp_path, {"a": normal(2)}, {})
    assert sorted(os.listdir(tmp_path)) == ["config.json", "model.safetensors", "notes.txt"]


@pytest.mark.parametrize(
    ("shard", "cause"),
    [
        ("gone.safetensors", "gone.safetensors is missing"),
        ("../model.safetensors", "leaves the folder"),
        ("/model.safetensors", "leaves the folder"),
        ("model-00002-of-00005.safetensors", "lists naïve/t here, but it is missing"),
    ],
)
def test_a_wrong_index(tmp_path, sharded, shard, cause):
    index = json.loads((path := tmp_path / "model.safetensors.index.json").read_text())
    index["weight_map"]["naïve/t"] = shard
    path.write_text(json.dumps(index))
    with pytest.raises(ValueError, match=cause):
        lp.load_pretrained(tmp_path)


@pytest.mark.slow
def test_what_the_layout_cannot_hold_is_refused(tmp_path):
    w = normal(4, 48)
    for q, cause in [
        (lp.quantize(w, "nf4"), "cannot hold nf4"),
        (lp.quantize(w, lp.Scheme("int5", 16)), "cannot hold .*int5"),
        (lp.quantize(w, "mxfp4"), "do not divide rows of 48"),
        (lp.quantize(w, "int8", axis=0), "along axis -1"),
    ]:
        with pytest.raises(ValueError, match=f"m.weight: .*{cause}"):
            lp.save_pretrained(tmp_path / "out", {"m.weight": q}, {})
    assert not os.listdir(tmp_path)


def test_one_scheme_makes_one_config_group(tmp_path):
    weights = {f"{width}.weight": lp.quantize(normal(2, width), "int4") for width in (192, 256)}
    lp.save_pretrained(tmp_path, weights, {})
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert [group["weights"]["group_size"] for group in config["config_groups"].values()] == [64]
    assert_same(lp.load_pretrained(tmp_path)["256.weight"], weights["256.weight"])


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.filterwarnings("ignore:transformers", "ignore:.*vLLM")
@pytest.mark.parametrize("seed", range(4))
def test_the_config_declares_exactly_what_is_quantized(tmp_path, seed):
    stems = ["model.layers", "model.vision_model.layers", "tower.layers", "a+b", "llm.a+b"]
    ends = ["mlp", "mlp_2", *(f"experts.{e}.w" for e in range(11))]
    modules = [f"{stem}.{n}.{end}" for stem in stems for n in (0, 1, 10) for end in ends]
    forms = [normal(2, 32), lp.quantize(normal(2, 32), "mxfp4"), lp.quantize(normal(2, 32), "fp8")]
    picks = np.random.default_rng(seed).choice(
        3, len(modules), p=[0.1 * seed, 0.6, 0.4 - 0.1 * seed]
    )
    weights = {f"{m}.weight": forms[i] for m, i in zip(modules, picks, strict=True)}
    lp.save_pretrained(tmp_path, weights, {})
    for group in settings_of(tmp_path)["config_groups"].values():
        patterns = [t[3:] if t[:3] == "re:" else re.escape(t) + "$" for t in group["targets"]]
        claimed = [any(re.match(p, module) for p in patterns) for module in modules]
        assert claimed == list(picks == (1 if group["weights"]["num_bits"] == 4 else 2))
    for name, loaded in lp.load_pretrained(tmp_path).items():
        assert_trees_equal(loaded, weights[name])


@pytest.mark.slow
def test_fused_siblings_share_a_tensor_scale_or_are_warned_of(tmp_path):
    names = ["0.w1.weight", "0.w3.weight", "0.w2.weight", "1.w1.weight", "1.w3.weight"]
    peaks = 1, 4, 2, 0, 8
    weights = {n: np.full((2, 16), v, np.float32) for n, v in zip(names, peaks, strict=True)}
    scheme = lp.get_scheme("nvfp4", tensor_scale="divide")
    with pytest.warns(UserWarning, match="0.w1.weight and 0.w3.weight have different tensor"):
        lp.save_pretrained(tmp_path, lp.quantize_tree(weights, scheme), {})
    shared = jax.jit(lambda w: lp.quantize_tree(w, scheme, share_tensor_scales=True))(weights)
    assert [2688 / shared[name].tensor_scale for name in names] == [4, 4, 2, 8, 8]
    with warnings.catch_warnings(action="error"):
        lp.save_pretrained(tmp_path, shared, {})


def test_stacked_siblings_share_a_scale_for_each_layer():
    ones = np.ones((2, 16, 4), np.float32)
    peaks = {"query": [1, 6], "key": [3, 2]}
    params = {n: {"kernel": ones * np.float32(p)[:, None, None]} for n, p in peaks.items()}
    for layer in lp.quantize_tree(params, "nvfp4", share_tensor_scales=True).values():
        assert_same(layer["kernel"].tensor_scale, np.float32([3, 6]) / np.float32(2688))


@pytest.fixture
def mixed(tmp_path):
    weights = {"a.weight": normal(8, 128), "a.bias": normal(8), "b.weight": normal(8, 128, seed=1)}
    weights["c.weight"] = lp.quantize(normal(8, 128), "mxfp4")
    lp.save_pretrained(tmp_path / "inner", weights, {})
    return weights


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.sampled(1)
def test_tensors_are_quantized_and_sharded_on_arrival(tmp_path, mixed, make_mesh, kind):
    mesh, rules = make_mesh(kind), {r"a\.|c\.": "nvfp4"}
    columns, want = NamedSharding(mesh, P(None, "d")), lp.quantize_tree(mixed, rules)
    loaded = lp.load_pretrained(tmp_path, subfolder="inner", shardings=columns, rules=rules)
    assert_trees_equal(loaded, want)
    assert loaded["a.bias"].sharding.spec == P()
    for x in (loaded["a.weight"].scales, loaded["b.weight"], loaded["c.weight"].data):
        assert x.sharding == columns
    with jax.set_mesh(mesh):
        loaded = lp.load_pretrained(tmp_path / "inner", shardings={"^[ab]": P("d"), "a.bias": P()})
    sharded = [n for n, x in loaded.items() if not jax.tree.leaves(x)[0].is_fully_replicated]
    assert sharded == ["a.weight", "b.weight"]


def test_wrong_shardings_are_refused_before_anything_is_read(
    tmp_path, mixed, make_mesh, monkeypatch
):
    monkeypatch.delattr(np, "fromfile")
    for options, cause in [
        ({"shardings": P("d")}, "needs a mesh"),
        ({"shardings": {"b": "d"}}, "a.bias: shardings takes"),
        ({"shardings": NamedSharding(make_mesh(), P(None, "d")), "rules": "int4"}, "a.weight: "),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            lp.load_pretrained(tmp_path / "inner", **options)


def test_a_large_mixture_is_read_without_matching_patterns(tmp_path, monkeypatch):
    forms = [lp.quantize(normal(2, 32), scheme) for scheme in ("mxfp4", "fp8")]
    lp.save_pretrained(tmp_path, {f"l{i}.weight": forms[i % 2] for i in range(400)}, {})
    monkeypatch.delattr("regex.compile")
    assert [w.scheme.name for w in lp.load_pretrained(tmp_path).values()] == ["mxfp4", "fp8"] * 200


@pytest.mark.parametrize(
    ("config", "name", "failure"),
    [
        ({"tie_word_embeddings": True}, "model.embed_tokens", "cannot tie a head"),
        ({"model_type": "vit"}, "encoder.layer.1.fc", "renames the layers of vit"),
        ({"model_type": "nomic_bert"}, "layers.0.Wqkv", "regroups the matrices"),
        ({"model_type": "gpt2"}, "h.0.c_attn", "cannot load gpt2's Conv1D"),
    ],
)
def test_known_failures_of_the_reader_are_named(tmp_path, config, name, failure):
    weights = {f"{name}.weight": lp.quantize(normal(2, 32), "fp8"), "l.0.x.weight": normal(2, 32)}
    with pytest.warns(UserWarning, match=f"transformers 5.27 {failure}"):
        lp.save_pretrained(tmp_path, weights, config)


def group_of(settings, module):
    """The bits that vLLM's matching finds for a module, or None if it is ignored."""
    if module in settings["ignore"]:
        return None
    (bits,) = [
        group["weights"]["num_bits"]
        for group in settings["config_groups"].values()
        if any(re.match(t[3:], module) if t[:3] == "re:" else t == module for t in group["targets"])
    ]
    return bits


@pytest.mark.filterwarnings("ignore:transformers")
@pytest.mark.parametrize("parts", ["w1 w2 w3", "linear linear_1 linear_v", "up_proj down_proj"])
def test_vllm_finds_experts_under_its_own_names(tmp_path, parts):
    w = normal(2, 128)
    forms = [lp.quantize(w, "int4"), w, lp.quantize(w, "int8")]
    weights = {
        f"model.layers.{i}.moe.experts.{e}.{part}.weight": form
        for i, form in enumerate(forms)
        for e in (0, 1)
        for part in parts.split()
    }
    lp.save_pretrained(tmp_path, weights, {})
    for part in ("gate_proj", "up_proj", "down_proj"):
        modules = [f"model.layers.{i}.moe.experts.0.{part}" for i in range(3)]
        assert [group_of(settings_of(tmp_path), module) for module in modules] == [4, None, 8]


@pytest.mark.parametrize("other", ["mxfp8", None])
@pytest.mark.parametrize(
    "names", ["q_proj v_proj", "gate_proj up_proj", "experts.0.w2 experts.1.w2"]
)
def test_fused_weights_in_different_forms_are_warned_of(tmp_path, names, other):
    (first, second), w = names.split(), normal(2, 32)
    weights = {f"0.{first}.weight": lp.quantize(w, "mxfp4")}
    weights[f"0.{second}.weight"] = lp.quantize(w, other) if other else w
    with warnings.catch_warnings(record=True, action="always") as seen:
        lp.save_pretrained(tmp_path, weights, {})
        lp.save_pretrained(
            tmp_path, dict(zip(["0.weight", "1.weight"], weights.values(), strict=True)), {}
        )
    (message,) = [str(w.message) for w in seen if "vLLM" in str(w.message)]
    assert first in message
    assert second in message


def test_an_odd_width_does_not_narrow_the_others_groups(tmp_path):
    weights = {f"{n}.weight": lp.quantize(normal(2, n), "int4") for n in (48, 144, 256)}
    with pytest.warns(UserWarning, match="Marlin kernel refuses groups of 16, which 144 has"):
        lp.save_pretrained(tmp_path, weights, {})
    loaded = lp.load_pretrained(tmp_path)
    assert [w.scheme.block for w in loaded.values()] == ["axis", 16, 128]
    for name, weight in weights.items():
        assert_same(loaded[name], weight)
