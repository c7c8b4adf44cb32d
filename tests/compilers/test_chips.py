"""Compiles with the real TPU or CUDA compiler, whichever is installed. See CONTRIBUTING.md."""

import functools
import importlib.util

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import NamedSharding, P

import jaxlowp as lp
from jaxlowp._jax.lowering import has_kernel

import chips
import workloads
from calls import CALLS
from helpers import ASYMMETRIC, COLLECTIVES, PRESETS

pytestmark = [pytest.mark.compilers, pytest.mark.filterwarnings("error::DeprecationWarning")]

ON_TPU = importlib.util.find_spec("libtpu") is not None
CHIPS = ["v5e", "v6e"] if ON_TPU else ["t4", "h100"]
WITH_KERNELS = ["v5e", "v6e"] if ON_TPU else ["a100", "l4", "h100"]
MAIN = "v5e" if ON_TPU else "h100"


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def packed(w, scheme, axis):
    return jax.eval_shape(lambda w: lp.quantize(w, scheme, axis=axis), w)


def times(axis):
    return lp.matmul if axis == -2 else lambda x, q: x @ q.mT


def kernels(compiled):
    return compiled.as_text().count('="tpu_custom_call"' if ON_TPU else '="__gpu$xla.gpu.triton"')


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", CALLS)
def test_every_jittable_function(name, chip):
    x = array(512, 512, dtype=jnp.float32)
    _, compiled = chips.compile_for(chip, lambda x: jax.tree.leaves(CALLS[name](x)), x)
    assert compiled.memory_analysis().temp_size_in_bytes < 64 << 20
    assert chip != "t4" or not kernels(compiled)


@pytest.mark.parametrize("name", CALLS)
def test_every_jittable_function_on_a_mesh(name):
    mesh = chips.mesh(MAIN, 4)
    x = chips.placed(array(512, 512, dtype=jnp.float32), NamedSharding(mesh, P("d")))
    with chips.described(MAIN, mesh):
        compiled = jax.jit(lambda x: jax.tree.leaves(CALLS[name](x))).lower(x).compile()
    assert not kernels(compiled)


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("axis", [-2, -1])
@pytest.mark.parametrize("scheme", workloads.SCHEMES)
def test_temporaries(scheme, axis, chip):
    w = array(8192, 8192)
    q, share = packed(w, scheme, axis), 0.25 if axis == -2 else 1.25
    calls = [(lambda w: lp.quantize(w, scheme, axis=axis), w), (lp.dequantize, q)]
    calls += [(times(axis), array(8, 8192), q)] * (chip != "t4")  # which decodes the whole weight
    calls += [(times(axis), array(4096, 8192), q)] * (ON_TPU and scheme != "int8")
    for call in calls:
        temporaries = chips.compile_for(chip, *call)[1].memory_analysis().temp_size_in_bytes
        assert temporaries < {"t4": 0.6, "h100": 0.3}.get(chip, share) * 2 * w.size, call


# Edges that tiles hang over, stacks, the longest single tile, and the most rows.
SHAPES = [
    ((576, 200), 1, jnp.bfloat16),
    ((2, 1792, 384), 64, jnp.float32),
    ((2350, 1100), 1500, jnp.float32),
    ((3, 2048, 128), 33, jnp.bfloat16),
]
WIDE_SCALES = lp.Scheme("uint4", 128, scale_format="bfloat16", zero_point=True)
BYTE_SCALES = lp.Scheme("int8", 128, scale_format="e4m3", tensor_scale="divide")
BLOCKED = [s for s in PRESETS if s not in ("int8", "fp8") and "fp6" not in s]


@pytest.mark.parametrize("chip", WITH_KERNELS)
@pytest.mark.parametrize(
    ("case", "scheme"), list(enumerate([*BLOCKED, ASYMMETRIC, WIDE_SCALES, BYTE_SCALES])), ids=str
)
def test_kernels_at_awkward_shapes(case, scheme, chip):
    for axis in (-2, -1):
        (*stack, length, width), rows, dtype = SHAPES[(case + 2 * axis + (chip != MAIN)) % 4]
        w = array(*stack, *(length, width)[:: 1 if axis == -2 else -1], dtype=dtype)
        x = array(*stack, rows if ON_TPU else min(rows, 64), length, dtype=dtype)

        def work(x, w, key, axis=axis):
            q = lp.quantize(w, scheme, axis=axis, rounding="stochastic", key=jax.random.key(key))
            y, pull_back = jax.vjp(lambda x: times(axis)(x, q), x)
            return q, lp.dequantize(q), y, pull_back(y)

        assert kernels(chips.compile_for(chip, work, x, w, array(dtype=jnp.int32))[1])


def round_trip_and_product(x, w, scheme, axis):
    q = lp.quantize(w, scheme, axis=axis)
    return q, lp.dequantize(q), times(axis)(x, q)


@pytest.mark.parametrize("how", ["Auto", "Explicit", "in_shardings", "shard_map"])
@pytest.mark.parametrize(("scheme", "axis"), [("mxfp4", -2), ("mxfp8", -1), ("int8", -2)])
def test_sharded_calls_need_no_collective(scheme, axis, how):
    mesh = chips.mesh(MAIN, 4, "Explicit" if how == "Explicit" else "Auto")
    fn = functools.partial(round_trip_and_product, scheme=scheme, axis=axis)
    args, spec = (array(8, 1024), array(1024, 1024)), P(None, "d") if axis == -2 else P("d", None)
    shardings, options = (NamedSharding(mesh, P()), NamedSharding(mesh, spec)), {}
    if how == "shard_map":
        results = spec, spec, P(None, "d")
        fn = jax.shard_map(fn, in_specs=(P(), spec), out_specs=results)
    if how == "in_shardings":
        options = {"in_shardings": shardings}
    else:
        args = chips.placed(args, shardings)
    with chips.described(MAIN, mesh):
        # Left to itself, an Explicit mesh asks for "gpu", which JAX resolves only with a card.
        traced = jax.jit(fn, **options).trace(*args)
        compiled = traced.lower(lowering_platforms=("tpu" if ON_TPU else "cuda",)).compile()
    assert not [name for name in COLLECTIVES if name in compiled.as_text()]
    assert bool(kernels(compiled)) == (how == "shard_map" and scheme != "int8")


def test_a_sharded_sum_needs_one_reduction():
    mesh, q = chips.mesh(MAIN, 4), packed(array(4096, 1024), "mxfp4", -2)
    q = chips.placed(q, lp.partition_specs(q, NamedSharding(mesh, P("d"))))
    x = chips.placed(array(8, 4096), NamedSharding(mesh, P(None, "d")))
    with chips.described(MAIN, mesh):
        text = jax.jit(lp.matmul).lower(x, q).compile().as_text()
    assert [name for name in COLLECTIVES if name in text] == ["all-reduce"]


@pytest.mark.parametrize("setting", ["1", "0"])
def test_the_switch(monkeypatch, setting):
    monkeypatch.setenv("JAXLOWP_KERNELS", setting)
    jax.clear_caches()
    fn = functools.partial(round_trip_and_product, scheme="mxfp4", axis=-2)
    traced, compiled = chips.compile_for(MAIN, fn, array(8, 512), array(512, 512))
    with chips.described(MAIN, chips.mesh(MAIN)):
        seen_by_bench = has_kernel(traced.lower())
    jax.clear_caches()
    assert bool(kernels(compiled)) == seen_by_bench == (setting == "1")


def test_64_bit_programs_take_no_kernel(x64):
    fn = functools.partial(round_trip_and_product, scheme="nvfp4", axis=-2)
    assert not kernels(chips.compile_for(MAIN, fn, array(8, 512), array(512, 512))[1])


def test_a_transposed_weight_is_not_moved():
    fn, q = lp.quantized(lambda x, w: x @ w.T), packed(array(8192, 8192), "mxfp4", -1)
    _, compiled = chips.compile_for(MAIN, fn, array(8, 8192), q)
    assert compiled.memory_analysis().temp_size_in_bytes < q.nbytes / 4


@pytest.mark.skipif(ON_TPU, reason="for GPUs without a kernel")
@pytest.mark.parametrize(("scheme", "axis"), [("mxfp4", -2), ("nvfp4", -1), ("mxfp8", -2)])
def test_a_few_rows_on_a_t4_store_no_decoded_weight(scheme, axis):
    q = packed(array(8192, 8192, dtype=jnp.float16), scheme, axis)
    _, compiled = chips.compile_for("t4", times(axis), array(8, 8192, dtype=jnp.float16), q)
    assert not kernels(compiled)
    assert compiled.memory_analysis().temp_size_in_bytes < q.nbytes / 4


def operand_types(compiled):
    """The type of the first operand of each product."""
    lines = [line for line in compiled.as_text().splitlines() if " = " in line]
    types = {line.split("=")[0].split()[-1]: line.split("=")[1].split()[0] for line in lines}
    products = [line for line in lines if " dot(" in line or "__cublas" in line]
    return [types["%" + p.partition("(%")[2].partition(",")[0]].partition("[")[0] for p in products]


@pytest.mark.skipif(ON_TPU, reason="a v5e has no FP8 units")
@pytest.mark.parametrize(("scheme", "operands"), [("int8", "s8"), ("fp8", "f8e4m3fn")])
def test_an_h100_multiplies_in_8_bits(scheme, operands):
    x, w = array(512, 1024), array(1024, 512)
    _, compiled = chips.compile_for("h100", lp.matmul, packed(x, scheme, -1), packed(w, scheme, -2))
    assert operand_types(compiled) == [operands]
    aware = lp.quantization_aware(lambda w, x: jnp.tanh(x @ w).sum(), scheme)
    _, compiled = chips.compile_for("h100", jax.grad(aware, (0, 1)), w, x)
    assert operand_types(compiled) == [operands] * 3


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("use", ["forward", "decoding", "gradient"])
def test_a_packed_flax_transformer_needs_few_temporaries(use):
    pytest.importorskip("flax")
    import models

    # A GPU's backward pass decodes one weight at a time, which is over a tenth of three layers.
    fn, args, whole = models.packed_use(use, width=1024, depth=6)
    assert chips.compile_for(MAIN, fn, *args)[1].memory_analysis().temp_size_in_bytes < 0.1 * whole


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("row", list(workloads.models()), ids=lambda row: row.name)
def test_whole_models(row):
    def memory(call):
        inputs = jax.eval_shape(call.make, jax.random.key(0))
        sizes = chips.compile_for(MAIN, call.fn, *inputs, donate=call.donate)[1].memory_analysis()
        return sizes.argument_size_in_bytes + sizes.temp_size_in_bytes

    assert memory(row.ours) < {"mxfp4": 0.5, "int8": 0.7, "float16": 1.5}[
        row.name.split()[-1]
    ] * memory(row.baseline)


@pytest.mark.skipif(ON_TPU, reason="a TPU's kernel reads each moment from memory")
@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("scheme", ["mxfp8", "int8"])
def test_8_bit_state_inside_the_scaler_stores_no_float32(scheme):
    tx = lp.dynamic_loss_scale(lp.quantize_state(optax.adamw(1e-3), scheme))
    params = array(16, 2048, 8192, dtype=jnp.float32)

    def step(params, state, grads):
        lp.scale_loss(jnp.float32(1), state)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = jax.eval_shape(tx.init, params)
    _, compiled = chips.compile_for("h100", step, params, state, params, donate=(0, 1))
    assert compiled.memory_analysis().temp_size_in_bytes < params.size


@pytest.mark.parametrize("recipe", ["int8", "fp8", "fp8_tensor", "fp8_block"])
@pytest.mark.parametrize("layer", ["convolution", "experts"])
def test_recipes_compile_for_every_layer(layer, recipe):
    def loss(w, x):
        if layer == "experts":
            return jnp.tanh(jax.lax.ragged_dot(x[0], w, jnp.int32([200, 0, 56]))).sum()
        layout = "NWC", "WIO", "NWC"
        return jnp.tanh(jax.lax.conv_general_dilated(x, w, (2,), "SAME", None, None, layout)).sum()

    args = array(3, 256, 128), array(4, 256, 256)
    step = jax.grad(lp.quantization_aware(loss, recipe), (0, 1))
    memory = chips.compile_for(MAIN, step, *args)[1].memory_analysis()
    assert memory.temp_size_in_bytes < 16 * memory.argument_size_in_bytes


@pytest.mark.skipif(ON_TPU, reason="for a GPU's layouts")
def test_a_scan_under_a_recipe_holds_no_copy_of_the_stack():
    def loss(stack, x):
        return jax.lax.scan(jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None)), x, stack)[0].sum()

    stack, step = array(16, 2048, 2048), jax.grad(lp.quantization_aware(loss, "int8"))
    compiled = chips.compile_for("h100", step, stack, array(128, 2048))[1]
    assert compiled.memory_analysis().temp_size_in_bytes < stack.size


@pytest.mark.parametrize("hadamard", [None, 64])
@pytest.mark.parametrize("scheme", ["q8_0", "int8", "q4_0"])
def test_a_step_decodes_one_layer_of_its_cache_at_a_time(scheme, hadamard):
    def step(caches, x, t):
        written = []
        for cache in caches:
            keys, values = (jax.lax.dynamic_update_slice(old, x, (0, t, 0, 0)) for old in cache)
            weights = jax.nn.softmax(jnp.einsum("bqhd,bthd->bhqt", x, keys))
            x = jnp.einsum("bhqt,bthd->bqhd", weights, values)
            written.append((keys, values))
        return written, x

    q = packed(array(4, 4096, 8, 128), lp.get_scheme(scheme, hadamard=hadamard), -1)
    args = [(q, q)] * 4, array(4, 1, 8, 128), array(dtype=jnp.int32)
    compiled = chips.compile_for(MAIN, lp.quantized(step, updates=True), *args, donate=0)[1]
    assert compiled.memory_analysis().temp_size_in_bytes < 1.2 * 4 * q.size
