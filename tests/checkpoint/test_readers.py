"""Opt-in: the real reader loads what we write. It downloads SmolLM2.

pip install torch transformers compressed-tensors accelerate
JAXLOWP_TEST_TRANSFORMERS=1 pytest tests/checkpoint/test_transformers.py
"""

import os

import numpy as np
import pytest

import jaxlowp as lp
from jaxlowp.cli import main

pytestmark = pytest.mark.skipif(not os.environ.get("JAXLOWP_TEST_TRANSFORMERS"), reason="opt-in")
REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"


def assert_transformers_gets(folder, weights, dtype):
    import torch
    import transformers

    unpack = transformers.CompressedTensorsConfig(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=unpack, dtype=getattr(torch, dtype)
    )
    theirs = model.state_dict()
    assert sum(isinstance(w, lp.QuantizedArray) for w in weights.values()) == 210
    for name, weight in lp.dequantize_tree(weights, dtype).items():
        np.testing.assert_array_equal(theirs[name].float().numpy(), np.asarray(weight, "f4"), name)


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "mxfp8", "fp8", "fp8_block", "int8", "int4"])
def test_the_command(tmp_path, scheme):
    assert main(["quantize", REPO, "--scheme", scheme, "-o", str(tmp_path)]) == 0
    assert_transformers_gets(tmp_path, lp.load_pretrained(tmp_path), "bfloat16")


@pytest.mark.parametrize("scheme", ["int4", lp.Scheme("uint4", 64, zero_point=True)], ids=str)
def test_save_pretrained(tmp_path, scheme):
    import transformers

    weights = lp.quantize_tree(lp.load_pretrained(REPO), {"_proj": scheme})
    lp.save_pretrained(tmp_path, weights, transformers.AutoConfig.from_pretrained(REPO).to_dict())
    assert_transformers_gets(tmp_path, weights, "float32")
