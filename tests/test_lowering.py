"""Lowers each jittable function for accelerators. That needs no such device, and runs on none."""

import re

import jax
import numpy as np
import pytest
from jax.export import export

import jaxlowp as lp

import chips
from calls import CALLS, ON_THE_HOST

WITH_KERNELS = {
    *("quantize", "dequantize", "QuantizedArray", "fake_quantize", "matmul", "dot_general"),
    *("quantize_state", "quantized_dot_general", "quantize_model"),
}


def test_every_public_name_is_accounted_for():
    assert set(CALLS) | ON_THE_HOST == set(lp.__all__)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.sampled(1)
def test_lowering(name):
    def fn(x):
        return jax.tree.leaves(CALLS[name](x))

    x = jax.ShapeDtypeStruct((512, 512), np.float32)
    for_v5e = chips.lower_for_v5e(fn, x).as_text()  # which runs Pallas's checks of each kernel
    assert "tpu_custom_call" in for_v5e or name not in WITH_KERNELS
    for module in for_v5e, export(jax.jit(fn), platforms=["cuda"])(x).mlir_module():
        text = re.sub(r"dense<[^>]*> : tensor<[\dx]*i64>", "", module)  # attributes
        assert "callback" not in re.sub(r"loc\(.*", "", text)
        assert not re.findall(r"tensor<(?:\d+x)*(?:f64|u?i64|u?i[24]|f[46]E\w+)>", text)
