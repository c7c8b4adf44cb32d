"""Which dtype parameters are stored in, computed in and returned in."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp._checks import check_choice
from jaxlowp._frameworks import nnx
from jaxlowp._types import DTypeLike, Leaf, Tree
from jaxlowp._warnings import warn
from jaxlowp.codec.dtypes import compute_dtype, is_float
from jaxlowp.quant.array import is_quantized


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Policy:
    """Casts the floats in a tree, and leaves integers, keys and quantized arrays alone.

    The casts are `astype`: differentiable, with NaN and zero kept and overflow to infinity.

    Attributes:
        compute_dtype: The dtype of the forward and backward pass.
        param_dtype: The dtype that parameters are stored in.
        output_dtype: The dtype of the model's outputs.

    Examples:
        >>> lp.Policy("float16").cast_to_compute({"w": jnp.ones(1), "ids": jnp.arange(1)})
        {'ids': Array([0], dtype=int32), 'w': Array([1.], dtype=float16)}
    """

    compute_dtype: DTypeLike
    param_dtype: DTypeLike = jnp.float32
    output_dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, compute_dtype(value, name))

    @classmethod
    def from_string(cls, text: str) -> "Policy":
        """Reads a policy as `jmp.get_policy` does, where `half` is bfloat16 on TPU, else float16.

        Parameters default to float32, compute to the parameters' dtype and output to compute's.

        Examples:
            >>> lp.Policy.from_string("compute=bf16,output=f32") == lp.Policy(jnp.bfloat16)
            True
        """

        def dtype(name: str) -> str:
            if name.strip().lower() != "half":
                return name
            return "bfloat16" if jax.default_backend() == "tpu" else "float16"

        if "=" not in text:
            return cls(*[dtype(text)] * 3)
        given: dict[str, str] = {}
        for part in filter(str.strip, text.split(",")):
            role, _, name = part.partition("=")
            role = check_choice("policy key", role, ["params", "compute", "output", "p", "c", "o"])
            if role[0] in given:
                raise ValueError(f"The policy {text!r} sets {role} twice.")
            given[role[0]] = dtype(name)
        params = given.get("p", "float32")
        compute = given.get("c", params)
        return cls(compute, params, given.get("o", compute))

    def cast_to_param(self, tree: Tree) -> Tree:
        """Casts to `param_dtype`."""
        return _cast(tree, self.param_dtype)

    def cast_to_compute(self, tree: Tree) -> Tree:
        """Casts to `compute_dtype`. It warns if the copy would lose a Flax NNX layer's updates."""
        if lost := nnx.state_in_modules(tree):
            warn(
                f"Casting copies this NNX module, so updates to its {', '.join(lost)} are lost: "
                "Dropout repeats its mask and BatchNorm keeps no statistics. Use jaxlowp.autocast."
            )
        return _cast(tree, self.compute_dtype)

    def cast_to_output(self, tree: Tree) -> Tree:
        """Casts to `output_dtype`."""
        return _cast(tree, self.output_dtype)


def _cast(tree: Tree, dtype: DTypeLike) -> Tree:
    nnx.check_pytree(tree)

    def cast(x: Leaf) -> Leaf:
        is_array = isinstance(x, jax.Array | np.ndarray | np.generic)
        return x.astype(dtype) if is_array and is_float(x.dtype) else x

    return jax.tree.map(cast, tree, is_leaf=is_quantized)
