"""Schemes and recipes share some names, so each is often passed where the other is needed."""

import re

import numpy as np
import pytest

import jaxlowp as lp
from jaxlowp.quant.recipe import RECIPES
from jaxlowp.quant.scheme import SCHEME_NAMES

W = np.ones((32, 32), np.float32)
CUSTOM = lp.Scheme("int3", 16)


def layer(w, x):
    return x @ w


NEED_A_RECIPE = [
    lambda spec: lp.quantization_aware(layer, spec),
    lambda spec: lp.quantization_aware(layer, {"kernel": spec}),
    lp.quantized_dot_general,
]
NEED_A_SCHEME = [
    lp.get_scheme,
    lambda spec: lp.quantize(W, spec),
    lambda spec: lp.fake_quantize(W, spec),
    lambda spec: lp.quantize_tree({"w": W}, spec),
    lambda spec: lp.quantize_tree({"w": W}, {"w": (spec, 0)}),
    lambda spec: lp.quantize_model(layer, W, W, spec),
    lambda spec: lp.quantize_calibrated(layer, W, [W], spec),
    lambda spec: lp.gptq(W, W, spec),
    lambda spec: lp.compare(W, spec),
    lambda spec: lp.compare(W, [spec]),
    lambda spec: lp.quantized(layer, activations=spec),
    lambda spec: lp.quantized_dot_general(weights=spec),
]


@pytest.mark.parametrize("call", NEED_A_RECIPE)
def test_a_scheme_in_place_of_a_recipe_gets_the_recipe_to_write(call):
    cases = [(name, name) for name in SCHEME_NAMES if name not in RECIPES]
    cases += [(" MXFP4", "mxfp4"), ("mxfp44", "mxfp4"), ("int8:mse", "int8:mse"), (CUSTOM, CUSTOM)]
    cases += [(lp.get_scheme("int8"), "int8"), (("nf4", 0), "nf4")]
    for given, meant in cases:
        with pytest.raises(ValueError if isinstance(given, str) else TypeError) as caught:
            call(given)
        assert "Did you mean" not in str(caught.value)
        (advice,) = re.findall(r"pass (Recipe\(.*\))\. ", str(caught.value))
        assert eval(advice, vars(lp).copy()) == lp.Recipe(weights=meant)


def test_the_advice_is_spelled_as_in_the_manual():
    with pytest.raises(ValueError, match=r'Recipe\(weights="mxfp4"\)'):
        lp.quantization_aware(layer, "mxfp4")


def test_a_mistyped_recipe_still_gets_the_nearest_one():
    with pytest.raises(ValueError, match="Did you mean 'nvfp4_full'"):
        lp.quantization_aware(layer, "nvfp4-full")


@pytest.mark.parametrize("call", NEED_A_SCHEME)
def test_a_recipe_in_place_of_a_scheme_is_named_as_one(call):
    with pytest.raises(TypeError, match=r"not a Recipe.*quantization_aware"):
        call(lp.Recipe(weights="mxfp4"))
    for name in RECIPES.keys() - set(SCHEME_NAMES):
        with pytest.raises(ValueError, match=r"that is a recipe.*quantization_aware"):
            call(name)
