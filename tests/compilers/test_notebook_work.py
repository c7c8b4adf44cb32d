"""The heavy functions of each notebook compile for one chip, and fit in a v5e's memory."""

import functools
import importlib.util

import jax
import jax.numpy as jnp
import pytest

import jaxlowp as lp
from jaxlowp.analysis import bench

import chips
from calls import audited
from notebooks import definitions

pytestmark = pytest.mark.usefixtures("standard_promotion")
CHIP = "v5e" if importlib.util.find_spec("libtpu") else "h100"
KEY = jax.random.key(0)


def array(*shape, dtype=jnp.int32):
    return jax.ShapeDtypeStruct(shape, dtype)


def formats(n):
    for row in bench.matching(bench.operations(8192), n["TIMED"]):
        yield row.ours.fn, *jax.eval_shape(row.ours.make, KEY)


def training(n):
    batches = array(n["STEPS"], n["BATCH"], n["CONTEXT"] + 1)
    params = jax.eval_shape(n["Model"]().init, KEY, array(1, n["CONTEXT"]))
    half = jax.eval_shape(lp.Policy("bfloat16").cast_to_compute, params)
    yield functools.partial(n["train_float16"], max_scale=2**45), params, batches
    yield functools.partial(n["train"], loss=n["loss"], tx=n["SMALL"]), half, batches
    yield functools.partial(n["train"], loss=n["AWARE"], tx=n["ADAMW"]), params, batches


def smollm(n, change=lambda model: model):
    """The function that quantizes the model, and the model before and after it."""

    def pack(model):
        return lp.quantize_model(n["logits"], model, array(1, 8), n["RULES"])

    model = jax.eval_shape(lambda: change(lp.Policy("bf16").cast_to_compute(n["SmolLM2"](KEY))))
    return pack, model, jax.eval_shape(pack, model)


def quantizing(n):
    pack, model, packed = smollm(n)
    yield pack, model
    yield lp.quantized(n["perplexity"]), packed, array(8, 128)
    yield n["next_tokens"], packed, array(1, 40), array()
    # Calibration is a loop on the host. This is the largest of its steps.
    w, gram = (array(n["HIDDEN"], n[name], dtype=jnp.float32) for name in ("WIDTH", "HIDDEN"))
    yield functools.partial(lp.gptq, scheme="nvfp4", axis=0, samples=2048), w, gram


def qlora(n):
    def adapt(model):
        model.layers = n["with_adapters"](model.layers, jax.random.split(KEY, n["LAYERS"]))
        return model

    def step(model, ids):
        optimizer = n["nnx"].Optimizer(model, n["TX"], wrt=n["nnx"].LoRAParam)
        return n["step"](model, optimizer, ids), model, optimizer

    n["START"] = 10
    yield step, smollm(n, adapt)[2], array(4, 17)


def simulating(n):
    x, matrix = (array(128, size, dtype=jnp.float32) for size in (16, 128))
    params = jax.eval_shape(n["Model"]().init, KEY, x)
    yield audited(n["Model"]().apply), params, x
    yield lp.simulate(n["conjugate_gradient"], "tf32"), matrix, array(128, dtype=jnp.float32)
    yield n["ON_H100"](n["in_chunks"]), *[array(128, 128, dtype=jnp.float8_e4m3fn)] * 2


WORK = {1: formats, 2: training, 3: quantizing, 4: qlora, 5: simulating}


@pytest.fixture(params=WORK)
def calls(request):
    if request.param > 1:
        pytest.importorskip("flax")
    return WORK[request.param](definitions(request.param))


@pytest.mark.slow
def test_it_lowers_for_a_v5e_with_kernels(calls):
    programs = [chips.lower_for_v5e(*call).as_text() for call in calls]
    assert "tpu_custom_call" in programs[-1] or calls.__name__ == "simulating"


@pytest.mark.compilers
def test_it_fits(calls):
    for call in calls:
        sizes = chips.compile_for(CHIP, *call)[1].memory_analysis()
        held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
        assert held < 8 << 30  # half of it, as the notebook holds other arrays too
