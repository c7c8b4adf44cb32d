import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import jaxlowp as lp

import oracle
from helpers import assert_same, mutations, normal, read_header, write_header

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
        (lambda s, t: s.update(quant_method="hqq"), "quant_method='hqq' is not supported"),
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
@pytest.mark.sampled(1)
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


def folder_with(folder, tensors, settings, file="config.json"):
    dense = {name: np.asarray(x, order="C") for name, x in tensors.items()}
    safetensors.numpy.save_file(dense, folder / "model.safetensors")
    document = {"quantization_config": settings} if file == "config.json" else settings
    (folder / file).write_text(json.dumps(document))
    return folder


def assert_decodes(folder, name, want):
    weights = lp.load_pretrained(folder)
    assert list(weights) == [name]
    assert_same(lp.dequantize(weights[name], np.float32), want.astype(np.float32))


STACK, THREE = FP8.reshape(3, 4, K), np.float32(3).reshape(())
PER_EXPERT, TILES = np.float32([2, 3, 5]), np.exp(normal(3, 2, 2))
BY_TILE = STACK.astype("f4") * TILES.repeat(2, 1).repeat(32, 2)
POWERS = np.uint8([[126, 129]])
BY_POWER = FP8.astype("f4") * np.repeat([0.5, 4], 32)
ROWS, COLUMNS = np.exp(normal(N)), np.exp(normal(3, K))
TILED = {"weight_block_size": [2, 32]}
IN_POWERS = {"weight_block_size": [128, 32], "scale_fmt": "ue8m0"}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}


@pytest.mark.parametrize(
    ("settings", "scale", "stored", "want"),
    [
        ({"fmt": "float8_e4m3fn"}, "m.weight_scale_inv", THREE, FP8.astype("f4") * 3),
        (TILED, "m.weight_scale", THREE[None], FP8.astype("f4") * 3),
        (MODELOPT, "m.weight_scale", THREE, FP8.astype("f4") * 3),
        ({"quant_method": "fbgemm_fp8"}, "m.weight_scale", ROWS[:, None], FP8 * ROWS[:, None]),
        (MODELOPT, "m.weight_scale", ROWS, FP8 * ROWS[:, None]),
        (IN_POWERS, "m.scale", POWERS, BY_POWER),
        (IN_POWERS, "m.weight_scale_inv", POWERS.view(ml_dtypes.float8_e8m0fnu), BY_POWER),
        (TILED, "m.up_proj_scale_inv", TILES, BY_TILE),
        ({}, "m.up_proj_scale", PER_EXPERT, STACK * PER_EXPERT[:, None, None]),
        (MODELOPT, "m.up_proj_weight_scale", THREE, STACK.astype("f4") * 3),
        (MODELOPT, "m.up_proj_weight_scale", COLUMNS, STACK * COLUMNS[:, None]),
    ],
)
def test_fp8_in_its_spellings(tmp_path, settings, scale, stored, want):
    name, codes = ("m.up_proj", STACK) if want.ndim == 3 else ("m.weight", FP8)
    tensors = {name: codes, scale: stored, "m.input_scale": THREE, "m.up_proj_input_scale": THREE}
    assert_decodes(folder_with(tmp_path, tensors, {"quant_method": "fp8"} | settings), name, want)


def test_mistrals_own_files(tmp_path):
    tensors = {"wq.weight": FP8, "wq.qscale_weight": THREE, "wq.qscale_act": THREE}
    folder_with(tmp_path, tensors, {"quantization": {"qformat_weight": "fp8_e4m3"}}, "params.json")
    (tmp_path / "model.safetensors").rename(tmp_path / "consolidated.safetensors")
    assert_decodes(tmp_path, "wq.weight", FP8.astype("f4") * 3)


@pytest.mark.parametrize("outer", [THREE, PER_EXPERT])
@pytest.mark.parametrize("turn", [np.asarray, np.matrix_transpose])
def test_a_modelopt_mixture_with_stacked_experts(tmp_path, outer, turn):
    s, v = (x.reshape(3, 4, 4) for x in scales(N, 4, E4M3))
    tensors = {"e.up_proj": turn(PACKED.reshape(3, 4, 32)), "e.up_proj_weight_scale": turn(s)}
    tensors |= {"e.up_proj_weight_scale_2": outer, "m.weight": FP8, "m.weight_scale": THREE}
    layers = {"e": {"quant_algo": "W4A16_NVFP4", "group_size": 16}, "m": {"quant_algo": "FP8"}}
    settings = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    weights = lp.load_pretrained(folder_with(tmp_path, tensors, settings, "hf_quant_config.json"))
    want = FP4.reshape(3, 4, K) * (v * outer[..., None, None]).repeat(16, 2)
    assert_same(weights["e.up_proj"], turn(want).astype("f4"))
    assert_same(weights["m.weight"], FP8.astype("f4") * 3)
    layers["m"]["quant_algo"] = "W4A16_AWQ"
    with pytest.raises(ValueError, match="m: quant_algo='W4A16_AWQ' is not supported"):
        lp.load_pretrained(folder_with(tmp_path, tensors, settings, "hf_quant_config.json"))


def integers(bits, size):
    """Codes as (in, out), with zero points and scales for each group."""
    codes, zeros = (RNG.integers(2**bits, size=(rows, 16)) for rows in (K, K // size))
    zeros[0, :2] = 0, 2**bits - 1
    return codes, zeros, scales(K // size, 16, np.float16)[0]


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize(("bits", "size"), [(4, 16), (8, K), (2, 32)])
def test_gptq(tmp_path, bits, size, version):
    codes, zeros, s = integers(bits, size)
    offsets = words(np.full_like(zeros, version == "gptq"), bits)
    tensors = {"m.qweight": words(codes.T, bits).T, "m.qzeros": words(zeros, bits) - offsets}
    tensors |= {"m.scales": s, "m.g_idx": (places := np.arange(K, dtype="i4") // size)}
    settings = {"bits": bits, "group_size": size % K or -1, "checkpoint_format": version}
    want = ((codes - zeros[places]) * s[places]).T
    assert_decodes(
        folder_with(tmp_path, tensors, settings, "quantize_config.json"), "m.weight", want
    )

    settings = {"quant_method": "gptq", "bits": 4, "format": version, "dynamic": {"+:m": {}}}
    assert_decodes(folder_with(tmp_path, tensors, settings), "m.weight", want)
    if size < K:
        places = tensors["m.g_idx"] = RNG.permutation(places)
        with pytest.warns(UserWarning, match="desc_act .* decoded to floats"):
            got = lp.load_pretrained(folder_with(tmp_path, tensors, settings))["m.weight"]
        assert_same(got, ((codes - zeros[places]) * s[places]).T.astype("f2"))


def test_awq(tmp_path):
    (codes, zeros, s), order = (
        integers(4, 32),
        np.add.outer([0, 8], [0, 2, 4, 6, 1, 3, 5, 7]).ravel(),
    )
    tensors = {"m.qweight": words(codes[:, order], 4), "m.qzeros": words(zeros[:, order], 4)}
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    want = ((codes - zeros.repeat(32, 0)) * s.repeat(32, 0)).T
    assert_decodes(folder_with(tmp_path, tensors | {"m.scales": s}, settings), "m.weight", want)
    with pytest.raises(ValueError, match="version='gemv' is not supported"):
        lp.load_pretrained(folder_with(tmp_path, tensors, settings | {"version": "gemv"}))


def test_bitsandbytes_blocks_run_across_rows(tmp_path):
    table, (s, _) = np.asarray(lp.decode(np.arange(16), "nf4")), scales(N, 1, np.float32)
    state = json.dumps({"blocksize": 64, "dtype": "bfloat16", "shape": [8, 96]}).encode()
    tensors = {"": (NIBBLES[:, ::2] << 4 | NIBBLES[:, 1::2]).reshape(-1, 1), ".absmax": s[:, 0]}
    tensors |= {".quant_map": table, ".quant_state.bitsandbytes__nf4": np.frombuffer(state, "u1")}
    tensors = {f"m.weight{end}": x for end, x in tensors.items()}
    folder_with(tmp_path, tensors, {"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "nf4"})
    assert_decodes(tmp_path, "m.weight", (table[NIBBLES] * s).reshape(8, 96))


def test_bitsandbytes_scales_that_are_quantized_in_turn(tmp_path):
    table, codes = np.asarray(lp.decode(np.arange(16), "nf4")), np.arange(N, dtype="u1") * 20
    levels, outer = np.arange(-128, 128, dtype="f4") / 128, np.float32([0.5, 2])
    state = {"blocksize": K, "dtype": "float32", "shape": [N, K]}
    state = json.dumps(state | {"nested_blocksize": 8, "nested_offset": 3.0}).encode()
    tensors = {"": (NIBBLES[:, ::2] << 4 | NIBBLES[:, 1::2]).reshape(-1, 1), ".absmax": codes}
    tensors |= {".quant_map": table, ".nested_quant_map": levels, ".nested_absmax": outer}
    tensors[".quant_state.bitsandbytes__nf4"] = np.frombuffer(state, "u1")
    tensors = {f"m.weight{end}": x for end, x in tensors.items()}
    folder_with(tmp_path, tensors, {"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "nf4"})
    largest = levels[codes] * outer.repeat(8)[:N] + 3
    assert_decodes(tmp_path, "m.weight", table[NIBBLES] * largest[:, None])


@pytest.mark.parametrize("settings", [None, {"quant_method": "mxfp4"}, LAYOUTS["ct nvfp4"][0]])
@pytest.mark.parametrize(
    ("name", "codes", "scale"),
    [
        ("e.gate_up_proj", STACK, "e.gate_up_proj_scale_inv"),
        ("e.w13", PACKED, "e.w13_weight_scale_2"),
        ("wq.weight", FP8, "wq.qscale_weight"),
        ("m.weight", FP8, "m.scale_weight"),
        ("m.weight", INT8, "m.SCB"),
        ("m.weight", INT8.view(np.uint32), "m.scales"),
        ("m.weight._data", INT8, "m.weight._scale"),
        ("m/kernel", INT8, "m/kernel/scale"),
    ],
)
def test_codes_never_pass_for_weights(tmp_path, settings, name, codes, scale):
    with pytest.raises(ValueError, match=f"({name}|{scale}) belongs to a quantized weight"):
        lp.load_pretrained(folder_with(tmp_path, {name: codes, scale: THREE}, settings))


def test_other_dtypes_do_not_block_a_file(tmp_path):
    tensors = {"mask": NIBBLES, "logit_scale": THREE, "bare": FP8, "z": normal(4).view("c8")}
    tensors |= {"f4": PACKED, "f6": PACKED[:3]}
    header, data = read_header(file := folder_with(tmp_path, tensors, None) / "model.safetensors")
    header["f4"] |= {"dtype": "F4", "shape": [N, K]}
    header["f6"] |= {"dtype": "F6_E2M3", "shape": [4, 32]}
    write_header(file, header, data)
    with pytest.warns(UserWarning, match="f6 is F6_E2M3.*raw bytes"):
        weights = lp.load_pretrained(tmp_path)
    for name, want in (tensors | {"f4": FP4, "f6": PACKED[:3].ravel()}).items():
        np.testing.assert_array_equal(np.asarray(weights[name]).astype(want.dtype), want)


@pytest.mark.parametrize(
    ("winner", "loser"), [("m", "re:.*"), ("re:m$", "Linear"), ("re:.*", "re:m$")]
)
def test_a_module_in_two_groups_goes_where_the_library_puts_it(tmp_path, winner, loser):
    """A name beats a pattern, which beats a class. Of two patterns, the first when sorted wins."""
    settings, tensors, want = LAYOUTS["ct packed int8"]
    right = settings["config_groups"]["g"] | {"targets": [winner]}
    wrong = {"targets": [loser], "weights": {"num_bits": 4, "strategy": "channel"}}
    for first, second in [(right, wrong), (wrong, right)]:
        folder = write(tmp_path, settings | {"config_groups": {"a": first, "b": second}}, tensors)
        got = lp.dequantize(lp.load_pretrained(folder)["m.weight"], np.float32)
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("(m|mm)+$", "time limit"), ("(m{9999}){9999}", "limit of size"), ("(", "not a regular")],
)
@pytest.mark.sampled(1)
def test_a_regular_expression_cannot_hang_the_reader(tmp_path, pattern, cause):
    settings = ct("float-quantized", type="float")
    settings["config_groups"]["h"] = settings["config_groups"]["g"] | {"targets": [f"re:{pattern}"]}
    tensors = {"m" * 80 + "!.weight": FP8, "m" * 80 + "!.weight_scale": THREE}
    with pytest.raises(ValueError, match=cause):
        lp.load_pretrained(folder_with(tmp_path, tensors, settings))


@pytest.mark.parametrize("document", [[1], {"quantization": "none"}])
def test_someone_elses_params_file_is_no_obstacle(tmp_path, document):
    folder_with(tmp_path, {"w": ROWS}, document, "params.json")
    assert_same(lp.load_pretrained(tmp_path)["w"], ROWS)


def test_a_models_own_scales_are_not_taken_for_those_of_activations(tmp_path):
    own = {"attn.q_scale": ROWS, "layer.attn_output_scale": THREE}
    folder_with(tmp_path, own | {"attn.k_scale": THREE}, {"quant_method": "fp8"})
    assert list(lp.load_pretrained(tmp_path)) == list(own)


@pytest.mark.parametrize(
    ("method", "tile", "shape"),
    [("tensor", None, ()), ("row", None, (N,)), ("block", [4, 32], (3, 2))],
)
@pytest.mark.parametrize("semantics", ["inverse", "multiplier"])
def test_gptqmodels_fp8(tmp_path, method, tile, shape, semantics):
    stored = 2 ** RNG.integers(3, 9, shape).astype(np.float32)
    settings = GPTQMODEL | {"quant_method": "fp8", "method": "fp8", "bits": 8, "group_size": -1}
    settings |= dict.fromkeys(["format", "checkpoint_format"], "float8_e4m3fn")
    settings |= {"weight_scale_method": method, "weight_block_size": tile}
    tensors = {"m.weight": FP8, "m.weight_scale_inv": stored}
    with pytest.raises(ValueError, match="weight_scale_semantics is missing"):
        lp.load_pretrained(folder_with(tmp_path, tensors, settings))
    # The quantizer's own file completes the config.
    settings["weight_scale_semantics"] = semantics
    folder_with(tmp_path, tensors, settings, "quantize_config.json")
    each = spread(stored, *tile) if tile else np.reshape(stored, (-1, 1))
    assert_decodes(tmp_path, "m.weight", FP8 / each if semantics == "inverse" else FP8 * each)


GPTQMODEL = {"sym": True, "desc_act": False, "lm_head": False, "pack_dtype": "int32"}
GPTQMODEL |= {"meta": {"quantizer": ["gptqmodel:5.0.0"]}, "dynamic": {"-:.*gate": {}}}
OPTIMUM = {"batch_size": 1, "damp_percent": 0.1, "model_seqlen": 2048, "use_cuda_fp16": False}
OPTIMUM |= {"exllama_config": {"version": 1}, "use_exllama": True, "dataset": "c4"}
AUTOROUND = {"autoround_version": "0.5.1", "act_bits": 16, "data_type": "int", "iters": 1000}
AUTOROUND |= {"enable_quanted_input": True, "scale_dtype": "torch.float16", "super_bits": None}
PUBLISHED = {
    "gptq": GPTQMODEL | OPTIMUM | AUTOROUND | {"bits": 4, "model_file_base_name": "model"},
    "awq": GPTQMODEL | AUTOROUND | {"zero_point": True, "backend": "autoawq", "do_fuse": False},
    "fp8": {"activation_scheme": "static", "ignored_layers": ["x"], "weight_per_tensor": False},
    "fbgemm_fp8": {"activation_scale_ub": 1200.0, "modules_to_not_convert": ["lm_head"]},
    "mxfp4": {"modules_to_not_convert": ["lm_head"], "dequantize": False},
    "bitsandbytes": {"_load_in_4bit": True, "llm_int8_threshold": 6.0},
    "modelopt": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "producer": {"name": "x"}},
    "compressed-tensors": {"version": "0.12", "global_compression_ratio": 1.2, "ignore": ["x"]},
}


@pytest.mark.parametrize("method", PUBLISHED)
def test_only_unknown_options_are_refused(tmp_path, method):
    settings, tensors = PUBLISHED[method] | {"quant_method": method}, {"w": ROWS}
    assert list(lp.load_pretrained(folder_with(tmp_path, tensors, settings | {"x": None}))) == ["w"]
    for name, value in [("weight_offset", 1), ("act_rotation", "hadamard"), ("signed", False)]:
        with pytest.raises(ValueError, match=f"{name}=.* is unknown"):
            lp.load_pretrained(folder_with(tmp_path, tensors, settings | {name: value}))


@pytest.mark.parametrize(
    "settings",
    [
        ct("pack-quantized", scale_power=2),
        ct("") | {"config_groups": {"g": {"scale_power": 2}}},
        ct("", scale_power=2) | MODELOPT | {"format": None},
        MODELOPT
        | {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {"m": MODELOPT | {"scale_power": 2}},
        },
        {"quant_method": "gptq", "dynamic": {"+:m": {"scale_power": 2}}},
        {"quant_method": "fp8", "dynamic": {"+:m": {"scale_power": 2}}},
    ],
)
def test_unknown_options_further_in_are_refused(tmp_path, settings):
    with pytest.raises(ValueError, match="scale_power=2 is unknown"):
        lp.load_pretrained(folder_with(tmp_path, {"w": ROWS}, settings))
