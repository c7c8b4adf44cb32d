"""Lowers each jittable function for accelerators. That needs no such device, and runs on none."""

import re

import jax
import numpy as np
import pytest
from jax.export import export

import jaxlowp as lp

from calls import CALLS, ON_THE_HOST


def test_every_public_name_is_accounted_for():
    assert set(CALLS) | ON_THE_HOST == set(lp.__all__)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
def test_lowering(name):
    fn = jax.jit(lambda x: jax.tree.leaves(CALLS[name](x)))
    module = export(fn, platforms=["tpu", "cuda"])(jax.ShapeDtypeStruct((512, 512), np.float32))
    text = re.sub(r"dense<[^>]*> : tensor<[\dx]*i64>", "", module.mlir_module())  # attributes
    assert "callback" not in re.sub(r"loc\(.*", "", text)
    assert not re.findall(r"tensor<(?:\d+x)*(?:f64|u?i64|u?i[24]|f[46]E\w+)>", text)
