"""Reading GGUF, against files that the `gguf` package writes and decodes."""

import struct
import sys
import warnings

import gguf
import jax
import numpy as np
import pytest

import jaxlowp as lp
from jaxlowp.checkpoint.gguf.blocks import WRITTEN, to_rows
from jaxlowp.checkpoint.pretrained import open_model
from jaxlowp.llm.config import read_config

from helpers import assert_close, normal

Type = gguf.GGMLQuantizationType
# Where in a block its float16 numbers start.
HALVES = {"Q8_0": [0], "Q4_0": [0], "Q5_0": [0], "IQ4_NL": [0], "Q6_K": [208], "Q3_K": [108]}
HALVES |= {kind: [0, 2] for kind in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")}
PACKED = [*WRITTEN, "Q4_K", "Q5_K", "Q6_K"]
SIZES = {"block_count": 1, "embedding_length": 256, "feed_forward_length": 8, "vocab_size": 8}
SIZES |= {"context_length": 64, "attention.head_count": 4, "attention.head_count_kv": 2}
KEYS, UP = "model.layers.0.self_attn.k_proj.weight", "model.layers.0.mlp.up_proj.weight"


def random_rows(kind, rows=8):
    (values, size), rng = gguf.GGML_QUANT_SIZES[Type[kind]], np.random.default_rng(0)
    blocks = rng.integers(0, 256, (rows, 256 // values, size), np.uint8)
    for start in HALVES.get(kind, []):
        scales = rng.standard_normal((*blocks.shape[:2], 1)) / 64
        blocks[..., start : start + 2] = scales.astype(np.float16).view(np.uint8)
    count = {"MXFP4": 1, "NVFP4": 4}.get(kind, 0)
    blocks[..., :count] = rng.integers(100, 127, blocks[..., :count].shape)
    return blocks.reshape(rows, -1)


def write(path, tensors, family="llama", keys=(), alignment=None, **options):
    """A tensor is an array, or a type's name and its bytes."""
    writer = gguf.GGUFWriter(path, family, **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    own = SIZES | {"attention.layer_norm_rms_epsilon": 1e-5}
    for key, value in ({f"{family}.{k}": v for k, v in own.items()} | dict(keys)).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, x in tensors.items():
        kind, x = (Type[x[0]], x[1]) if isinstance(x, tuple) else (None, x)
        writer.add_tensor(name, x, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.slow
@pytest.mark.parametrize("kind", PACKED)
def test_each_type_stays_packed_with_its_values(tmp_path, kind):
    rows = random_rows(kind)
    q = lp.load_pretrained(write(tmp_path / "m.gguf", {"blk.0.attn_k.weight": (kind, rows)}))[KEYS]
    want = gguf.quants.dequantize(rows, Type[kind])[[0, 2, 1, 3, 4, 6, 5, 7]]
    assert q.nbytes <= rows.size + 1.6 * q.size / 8
    run = jax.jit(lp.quantized(lambda w, x: (w[:], x @ w.T)))
    got, product = run(q, x := normal(2, 256))
    np.testing.assert_allclose(got, want, atol=1e-7 * np.abs(want).max(), rtol=0)
    assert_close(product, x @ want.T)
    if kind in WRITTEN:
        np.testing.assert_array_equal(to_rows(q)[[0, 2, 1, 3, 4, 6, 5, 7]], rows)


def test_nvfp4_takes_its_tensor_scale_and_has_no_nan(tmp_path):
    rows = random_rows("NVFP4")
    rows[0, :2] = 0x7F, 0xC0
    tensors = {"blk.0.ffn_up.weight": ("NVFP4", rows), "blk.0.ffn_up.scale": np.float32([0.25])}
    tensors["blk.0.ffn_up.input_scale"] = np.float32([3])
    ((name, q),) = lp.load_pretrained(write(tmp_path / "m.gguf", tensors)).items()
    assert name == UP
    np.testing.assert_array_equal(q, gguf.quants.dequantize(rows, Type.NVFP4) / 4)
    tensors["blk.0.ffn_up.weight"] = "Q8_0", random_rows("Q8_0")
    with pytest.raises(ValueError, match=r"ffn_up\.weight: Only NVFP4 may have a \.scale"):
        lp.load_pretrained(write(tmp_path / "m.gguf", tensors))


def test_other_types_are_decoded_with_a_warning(tmp_path):
    file = write(
        tmp_path / "m.gguf", {"blk.0.ffn_up.weight": ("Q3_K", rows := random_rows("Q3_K"))}
    )
    with pytest.warns(UserWarning, match="Q3_K tensors cannot stay packed"):
        got = lp.load_pretrained(file)[UP]
    np.testing.assert_array_equal(got, gguf.quants.dequantize(rows, Type.Q3_K))
    with pytest.raises(ValueError, match="cannot decode its Q8_K"):
        lp.load_pretrained(write(file, {"blk.0.ffn_up.weight": ("Q8_K", random_rows("Q8_K"))}))


@pytest.mark.parametrize(
    ("family", "order"), [("llama", [0, 2, 1, 3, 4, 6, 5, 7]), ("qwen2", range(8))]
)
def test_only_llama_reorders_rows_and_biases(tmp_path, family, order):
    file = write(tmp_path / "blob", {"blk.12.attn_k.bias": np.arange(8, dtype="f4")}, family)
    assert lp.load_pretrained(file)["model.layers.12.self_attn.k_proj.bias"].tolist() == [*order]


@pytest.mark.parametrize(("family", "name"), [("gemma", "attn_q"), ("llama", "ffn_gate_inp")])
def test_unknown_tensors_keep_their_names_with_a_warning(tmp_path, family, name):
    file = write(tmp_path / "m.gguf", {f"blk.0.{name}.weight": normal(8, 4)}, family)
    with pytest.warns(UserWarning, match=f"such as blk.0.{name}.weight"):
        assert list(lp.load_pretrained(file)) == [f"blk.0.{name}.weight"]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"llama.attention.scale": 0.5}, "llama.attention.scale is unknown"),
        ({"llama.rope.dimension_count": 8}, "llama.rope.dimension_count is unknown"),
        ({"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 2.0}, "'yarn'"),
        ({"llama.attention.head_count": [4, 4]}, "num_attention_heads"),
    ],
)
def test_a_model_that_we_would_run_wrongly_is_refused(tmp_path, keys, cause):
    model = open_model(write(tmp_path / "m.gguf", {"output_norm.weight": normal(4)}, keys=keys))
    with pytest.raises(ValueError, match=cause):
        read_config(model.config)


@pytest.mark.parametrize("key", ["llama.rope.scaling.factor", "llama.rope.scale_linear"])
def test_linear_rope_scaling_under_its_new_and_its_old_key(tmp_path, key):
    model = open_model(write(tmp_path / "m.gguf", {"output.weight": normal(8, 4)}, keys={key: 4.0}))
    assert read_config(model.config).rates == pytest.approx(1e4 ** -(np.arange(32) / 32) / 4)


@pytest.mark.parametrize("alignment", [4, 1024])
def test_the_data_starts_at_the_files_own_alignment(tmp_path, alignment):
    tensors = {"blk.0.ffn_up.weight": normal(3, 3), "output.weight": normal(1, 3, seed=1)}
    got = lp.load_pretrained(write(tmp_path / "m.gguf", tensors, alignment=alignment))
    np.testing.assert_array_equal(got[UP], tensors["blk.0.ffn_up.weight"])
    np.testing.assert_array_equal(got["lm_head.weight"], tensors["output.weight"])


def test_a_split_file_opens_by_any_part(tmp_path):
    tensors = {f"blk.{i}.ffn_up.weight": normal(2, 4, seed=i) for i in range(3)}
    write(tmp_path / "m.gguf", tensors, split_max_tensors=1)
    first, second, third = sorted(tmp_path.iterdir())
    for path in (first, third, tmp_path):
        np.testing.assert_array_equal([*lp.load_pretrained(path).values()], [*tensors.values()])
    second.write_bytes(third.read_bytes())
    with pytest.raises(ValueError, match="is not part 2 of 3"):
        lp.load_pretrained(first)
    with pytest.raises(ValueError, match="one of 3 parts, but its name"):
        lp.load_pretrained(second.rename(tmp_path / "other.gguf"))
    with pytest.raises(ValueError, match=f"{second.name} is missing"):
        lp.load_pretrained(first)
    with pytest.raises(ValueError, match="has 2 GGUF files, so name one"):
        lp.load_pretrained(tmp_path)


def test_every_cut_and_every_damaged_byte_gives_a_clear_error_or_a_model(tmp_path):
    tensors = {
        "blk.0.attn_q.weight": normal(8, 2),
        "output.weight": ("Q8_0", random_rows("Q8_0", 2)),
    }
    file = write(tmp_path / "m.gguf", tensors, keys={"tokenizer.ggml.tokens": ["a", "b"]})
    data, start = file.read_bytes(), int(gguf.GGUFReader(file).data_offset)
    for size in [*range(0, start, 3), len(data) - 1]:
        file.write_bytes(data[:size])
        with pytest.raises(ValueError, match=r"m\.gguf: .*(truncated|not a GGUF file)"):
            open_model(file)
    errors = []
    for place in range(start):
        file.write_bytes(data[:place] + b"\xfe" + data[place + 1 :])
        try:
            with warnings.catch_warnings(action="ignore"):
                [stored.read() for stored in open_model(file).weights.values()]
        except (ValueError, TypeError) as error:
            errors.append(str(error))
    assert all(error.startswith(f"{file}: ") for error in errors)


def header(tensors, keys, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest + bytes(4096)


def entry(name, form, *numbers):
    return struct.pack(f"<Q{len(name)}s{form}", len(name), name, *numbers)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (header(2**60, 0), "claims .* tensors"),
        (header(0, 2**60), "claims .* keys"),
        (header(0, 1, struct.pack("<Q", 2**60)), "a length there is wrong"),
        (header(0, 1, entry(b"k", "IIQ", 9, 8, 2**40)), "claims .* entries"),
        (header(0, 1, entry(b"k", "IIQ", 9, 9, 1)), "value of type 9"),
        (header(0, 2, entry(b"k", "IB", 0, 1) * 2), "lists k twice"),
        (header(0, 1, entry(b"general.alignment", "II", 4, 0)), "no power of two"),
        (header(1, 0, entry(b"w", "I", 2**31)), "claims .* axes"),
        (header(1, 0, entry(b"w", "IQQIQ", 2, 2**32, 2**32, 0, 0)), "w: The file is truncated"),
        (header(1, 0, entry(b"w", "IQQIQ", 2, 0, 2**60, 0, 0)), "is empty"),
        (header(1, 0, entry(b"w", "IQIQ", 1, 33, 8, 0)), "do not divide rows of 33"),
        (header(1, 0, entry(b"w", "IQIQ", 1, 32, 999, 0)), "type 999"),
        (header(2, 0, b"".join(entry(n, "IQIQ", 1, 8, 0, 0) for n in (b"a", b"b"))), "overlaps"),
        (b"GGUF\0\0\0\3" + bytes(99), "big-endian"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_absurd_headers(tmp_path, data, cause):
    (tmp_path / "m.gguf").write_bytes(data)
    with pytest.raises(ValueError, match=rf"m\.gguf: .*{cause}"):
        lp.load_pretrained(tmp_path / "m.gguf")


def test_the_extra_is_named(tmp_path, monkeypatch):
    file = write(tmp_path / "m.gguf", {"output.weight": normal(2, 2)})
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ImportError, match="needs the 'gguf' extra"):
        lp.load_pretrained(file)
