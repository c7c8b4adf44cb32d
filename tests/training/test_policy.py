import jax
import jax.numpy as jnp
import jmp
import numpy as np
import pytest

import jaxlowp as lp


def test_only_plain_floats_are_cast():
    q = lp.quantize(np.ones(4, "f4"), "int8")
    tree = [jnp.ones(2), np.ones(2), jnp.arange(2), jax.random.key(0), q, "text"]
    policy = lp.Policy(jnp.bfloat16, "f16")
    cast = policy.cast_to_compute(tree)
    assert [cast[0].dtype, cast[1].dtype] == [jnp.bfloat16] * 2
    assert all(a is b for a, b in zip(cast[2:], tree[2:], strict=True))
    assert policy.cast_to_param(cast)[0].dtype == jnp.float16
    assert jax.jit(lambda p, x: p.cast_to_output(x))(policy, cast[0]).dtype == jnp.float32


@pytest.mark.parametrize(
    "text", ["half", "bf16", "c=f16", "p=f16", "params=float32,compute=half,output=full"]
)
def test_strings_mean_what_they_mean_to_jmp(text):
    assert vars(lp.Policy.from_string(text)) == vars(jmp.get_policy(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [("c=int8", "compute_dtype"), ("x=f16", "policy key"), ("c=f16,c=f32", "twice")],
)
def test_bad_strings(text, message):
    with pytest.raises(ValueError, match=message):
        lp.Policy.from_string(text)
