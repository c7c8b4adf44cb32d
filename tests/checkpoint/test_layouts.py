import json
import os

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import jaxlowp as lp
from jaxlowp.checkpoint import export

import oracle
from helpers import ASYMMETRIC, assert_same, mutations, normal

E4M3, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16
RNG = np.random.default_rng(0)
N, K = 12, 64
NIBBLES = RNG.integers(16, size=(N, K), dtype=np.uint8)
PACKED, FP4 = NIBBLES[:, ::2] | NIBBLES[:, 1::2] << 4, oracle.values("float4_e2m1fn")[NIBBLES]
FP8, INT8 = (normal(N, K) * 50).astype(E4M3), RNG.integers(-128, 128, (N, K), np.int8)


def scales(rows, columns, dtype):
    if dtype == np.uint8:
        stored = RNG.integers(120, 130, (rows, columns), np.uint8)
        return stored, 2.0 ** (stored - 127.0)
    stored = np.exp(normal(rows, columns)).astype(dtype)
    return stored, stored.astype(np.float32)


def spread(per_block, rows, columns):
    return per_block.repeat(rows, 0).repeat(columns, 1)[:N, :K]


def words(offset_values, bits):
    x = np.pad(offset_values, [(0, 0), (0, -offset_values.shape[1] % (32 // bits))]).astype("i8")
    return (
        (x.reshape(len(x), -1, 32 // bits) << np.arange(0, 32, bits))
        .sum(-1)
        .astype("u4")
        .view("i4")
    )


def ct(layout, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"g": group}}


def layouts():
    """Each layout built by hand: its settings, its tensors, and the values that they stand for."""
    s, v = scales(N, 4, E4M3)
    by = np.float32([13.7])
    config = ct("nvfp4-pack-quantized", num_bits=4, type="float", group_size=16)
    tensors = {"_packed": PACKED, "_scale": s, "_global_scale": by}
    yield "ct nvfp4", config, tensors, FP4 * spread(v / by, 1, 16)
    tensors = {"": PACKED, "_scale": s, "_scale_2": by.reshape(())}
    yield (
        "modelopt",
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        tensors,
        FP4 * spread(v * by, 1, 16),
    )
    s, v = scales(N, 2, np.uint8)
    config = ct("mxfp4-pack-quantized", num_bits=4, type="float", group_size=32)
    yield "ct mxfp4", config, {"_packed": PACKED, "_scale": s}, FP4 * spread(v, 1, 32)
    config = ct("mxfp8-quantized", num_bits=8, type="float", group_size=32)
    yield "ct mxfp8", config, {"": FP8, "_scale": s}, FP8.astype("f4") * spread(v, 1, 32)
    s, v = scales(2, 3, np.float32)
    want = FP8.astype("f4") * spread(v, 8, 24)
    yield (
        "deepseek",
        {"quant_method": "fp8", "weight_block_size": [8, 24]},
        {"": FP8, "_scale_inv": s},
        want,
    )
    config = ct("float-quantized", type="float", strategy="block", block_structure=[8, 24])
    yield "ct fp8 block", config, {"": FP8, "_scale": s}, want
    yield (
        "ct fp8 tensor",
        ct("float-quantized", type="float"),
        {"": FP8, "_scale": by},
        FP8.astype("f4") * by,
    )
    s, v = scales(N, 1, np.float16)
    config = ct("int-quantized", strategy="channel", symmetric=False)
    yield (
        "ct int8",
        config,
        {"": INT8, "_scale": s, "_zero_point": INT8[:, :1].copy()},
        (INT8 - INT8[:, :1].astype("f4")) * v,
    )
    shape = np.int64([N, K])
    tensors = {"_packed": words(INT8.astype(int) + 128, 8), "_scale": s, "_shape": shape}
    yield "ct packed int8", ct("pack-quantized", strategy="channel"), tensors, INT8 * v
    (s, v), points = scales(N, 2, BF16), NIBBLES[:, 5:7]
    tensors = {"_packed": words(NIBBLES, 4), "_scale": s, "_shape": shape}
    yield (
        "ct int4",
        ct("pack-quantized", num_bits=4, group_size=32),
        tensors,
        (NIBBLES - 8.0) * spread(v, 1, 32),
    )
    tensors = tensors | {"_zero_point": words(points.T, 4).T.copy()}
    config = ct("pack-quantized", num_bits=4, group_size=32, symmetric=False)
    yield (
        "ct int4 offset",
        config,
        tensors,
        (NIBBLES - 1.0 * spread(points, 1, 32)) * spread(v, 1, 32),
    )


LAYOUTS = {name: rest for name, *rest in layouts()}


def write(folder, settings, tensors):
    tensors = {f"m.weight{end}": x for end, x in tensors.items()} | {
        "norm.weight": np.ones(2, BF16)
    }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    text = json.dumps({"quantization_config": settings}, indent=1).replace("\n", "\r\n")
    (folder / "config.json").write_bytes(text.encode("utf-8-sig"))
    return folder


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_decode_exactly_and_survive_being_written(tmp_path, name):
    settings, tensors, want = LAYOUTS[name]
    weights = lp.load_pretrained(write(tmp_path, settings, tensors))
    assert list(weights) == ["m.weight", "norm.weight"]
    assert_same(lp.dequantize(weights["m.weight"], np.float32), want.astype(np.float32))
    lp.save_pretrained(tmp_path / "out", weights, {})
    again = lp.dequantize(lp.load_pretrained(tmp_path / "out")["m.weight"], np.float32)
    np.testing.assert_allclose(again, want.astype(np.float32), rtol=2**-22 * (name == "modelopt"))


def test_gpt_oss_swaps_the_last_two_axes(tmp_path):
    s, v = scales(N, 2, np.uint8)
    tensors = {"_blocks": PACKED.reshape(3, 4, 2, 16), "_scales": s.reshape(3, 4, 2)}
    q = lp.load_pretrained(write(tmp_path, {"quant_method": "mxfp4"}, tensors))["m.weight"]
    assert_same(q, (FP4 * spread(v, 1, 32)).reshape(3, 4, K).mT)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda s, t: s.update(quant_method="awq"), "quant_method='awq' is not supported"),
        (lambda s, t: s.update(format="marlin-24"), "marlin-24"),
        (lambda s, t: s.update(sparsity_config={"format": "sparse-bitmask"}), "sparse-bitmask"),
        (lambda s, t: s.update(transform_config={"config_groups": {}}), "transform_config"),
        (lambda s, t: s["config_groups"]["g"]["weights"].update(actorder="group"), "actorder"),
        (lambda s, t: s["config_groups"]["g"]["weights"].update(num_bits=3), "num_bits=3"),
        (lambda s, t: s["config_groups"]["g"]["weights"].update(group_size=16), "should have"),
        (lambda s, t: s.clear(), "config.json does not describe"),
        (lambda s, t: t.pop("_scale"), "m.weight_scale is missing"),
        (lambda s, t: t.update(_g_idx=np.arange(K)), "weight_g_idx"),
    ],
)
def test_what_is_unsupported_or_missing_is_named(tmp_path, change, cause):
    settings, tensors = json.loads(json.dumps(LAYOUTS["ct int4"][0])), dict(LAYOUTS["ct int4"][1])
    change(settings, tensors)
    with pytest.raises(ValueError, match=f"{tmp_path.name}: .*{cause}"):
        lp.load_pretrained(write(tmp_path, settings, tensors))


@pytest.mark.parametrize("name", ["ct int4 offset", "ct nvfp4", "ct fp8 block", "deepseek"])
def test_fuzzed_settings_give_the_right_values_or_an_error(tmp_path, name):
    settings, tensors, want = LAYOUTS[name]
    refusals = []
    for changed in mutations(settings, 150):
        try:
            q = lp.load_pretrained(write(tmp_path, changed, tensors))["m.weight"]
        except ValueError as error:
            refusals.append(str(error))
        else:
            assert_same(lp.dequantize(q, np.float32), want.astype(np.float32))
    assert len(refusals) > 50
    assert all(message.startswith(str(tmp_path)) for message in refusals)


@pytest.fixture
def sharded(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 100)
    w = normal(8, 192)
    schemes = ["int4", "mxfp4", ASYMMETRIC, lp.Scheme("int8", "tensor", zero_point=True)]
    weights = {f"{i}.weight": lp.quantize(w, scheme) for i, scheme in enumerate(schemes)}
    weights["naïve/t"] = w.T
    (tmp_path / "notes.txt").write_text("mine")
    lp.save_pretrained(tmp_path, weights, {"model_type": "llama"})
    return weights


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


@pytest.mark.parametrize("failing_move", [1, 8, 9])
def test_a_failure_while_files_move_puts_the_old_ones_back(
    tmp_path, sharded, monkeypatch, failing_move
):
    before, replace, moves = {p.name: p.read_bytes() for p in tmp_path.iterdir()}, os.replace, []

    def flaky(source, target):
        moves.append(source)
        if len(moves) == failing_move:
            raise OSError(28, "No space left on device")
        replace(source, target)

    monkeypatch.setattr(os, "replace", flaky)
    with pytest.raises(OSError, match="No space"):
        lp.save_pretrained(tmp_path, {"a": normal(2)}, {})
    assert {p.name: p.read_bytes() for p in tmp_path.iterdir()} == before


def test_what_the_layout_cannot_hold_is_refused(tmp_path):
    w = normal(4, 48)
    for q, cause in [
        (lp.quantize(w, "nf4"), "cannot hold nf4"),
        (lp.quantize(w, "mxfp4"), "do not divide rows of 48"),
        (lp.quantize(w, "int8", axis=0), "along axis -1"),
    ]:
        with pytest.raises(ValueError, match=f"m.weight: .*{cause}"):
            lp.save_pretrained(tmp_path / "out", {"m.weight": q}, {})
    assert not os.listdir(tmp_path)


def test_a_repo_id_goes_to_the_hub(tmp_path, monkeypatch):
    write(tmp_path, *LAYOUTS["modelopt"][:2])
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda repo, **_: {"a/b": tmp_path}[repo]
    )
    assert "m.weight" in lp.load_pretrained("a/b")
    with pytest.raises(FileNotFoundError, match="not a file, a folder or a repo id"):
        lp.load_pretrained("no/such/folder")


def test_one_scheme_makes_one_config_group(tmp_path):
    weights = {f"{width}.weight": lp.quantize(normal(2, width), "int4") for width in (192, 256)}
    lp.save_pretrained(tmp_path, weights, {})
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert [group["weights"]["group_size"] for group in config["config_groups"].values()] == [64]
    assert_same(lp.load_pretrained(tmp_path)["256.weight"], weights["256.weight"])
