"""The rules of `quantized(updates=True)`: writes into a packed array, as into a KV cache."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxlowp._jax import calls
from jaxlowp._jax.jaxprs import AnyJaxpr, open_jaxpr
from jaxlowp.ops.meshes import with_out_types
from jaxlowp.ops.quantize import quantize
from jaxlowp.program.dependence import propagate
from jaxlowp.quant.array import QuantizedArray, shared_axes
from jaxlowp.quant.blocks import spans_matrix
from jaxlowp.transform.autocast.matmuls import is_product
from jaxlowp.transform.autocast.primitive import narrowed_p
from jaxlowp.transform.core.boxes import Value
from jaxlowp.transform.core.notes import Requantized
from jaxlowp.transform.weights.box import is_weight
from jaxlowp.transform.weights.moves import slices
from jaxlowp.transform.weights.packed import Packed


@dataclasses.dataclass(frozen=True)
class Writing(Packed):
    """Quantizes what is written into a packed array, and leaves its other blocks as they are."""

    def apply(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
        write = _WRITES.get(eqn.primitive.name)
        if write is None or (q := _packed(w := inputs[0])) is None:
            return super().apply(eqn, inputs)
        if (new := write(eqn, q, *(self.unbox(x, eqn) for x in inputs[1:]))) is None:
            return None
        self.note_use(w, "write", alone=False)
        return [w.replace(packed=new, untouched=False)]

    def as_carry(self, x: Value, eqn: JaxprEqn, position: int, before: Value) -> Value:
        if (q := _packed(before)) is None or not _is_updated_by(eqn, position):
            return self.unbox(x, eqn)
        return before.replace(
            packed=self.stored_like(x, q, before.sources[0].leaf), untouched=False
        )

    def stored_like(self, x: Value, old: QuantizedArray, leaf: int) -> QuantizedArray:
        """The new value of an argument, in the layout that it had."""
        if (new := _packed(x)) is not None and _layout(new) == _layout(old):
            return new
        self.notes.append(Requantized(leaf))
        return quantize(self.unbox(x, None), old.scheme, axis=(old.axis, *shared_axes(old)))


def updated_from(jaxpr: AnyJaxpr) -> list[set[int]]:
    """For each result, the inputs of its shape that it comes from by no product, sum or lookup."""

    def keeps_elements(eqn: JaxprEqn) -> bool:
        name = eqn.primitive.name
        mixes = is_product(eqn) or eqn.primitive is narrowed_p or name == "gather"
        return not (mixes or (name.startswith("reduce_") and "axes" in eqn.params))

    plain: Any = open_jaxpr(jaxpr)
    shapes = [getattr(var.aval, "shape", None) for var in plain.invars]
    found = propagate(jaxpr, [frozenset([i]) for i in range(len(shapes))], keeps_elements)
    pairs = zip(found, plain.outvars, strict=True)
    return [{i for i in own if shapes[i] == getattr(y.aval, "shape", None)} for own, y in pairs]


def _is_updated_by(loop: JaxprEqn, position: int) -> bool:
    call = calls.as_call(loop)
    if isinstance(call, calls.Scan):
        carry = call.split(range(len(loop.invars)))[1][position]
    else:
        assert isinstance(call, calls.While)
        carry = call.body_constants + position
    return carry in updated_from(call.body)[position]


def _packed(x: Value) -> QuantizedArray | None:
    """The quantized array, if that is all that a value is."""
    is_plain = is_weight(x) and x.floats is None and x.factor is None
    return x.packed if is_plain and x.packed.dtype == x.dtype else None


def _layout(q: QuantizedArray) -> tuple:
    return jax.tree.structure(q), [x.shape for x in jax.tree.leaves(q)]


def _update_slice(
    eqn: JaxprEqn, q: QuantizedArray, values: jax.Array, *starts: Any
) -> QuantizedArray | None:
    index = [slice(None)] * q.ndim
    for axis, start, size in slices(q.shape, starts, jnp.shape(values), [1] * q.ndim):  # type: ignore[misc]
        index[axis] = slice(start, start + size)
    try:
        return q.at[tuple(index)].set(values)
    except ValueError:  # it would cut a block
        return None


def _scatter(
    eqn: JaxprEqn, q: QuantizedArray, indices: jax.Array, values: jax.Array
) -> QuantizedArray | None:
    """Scatters each leaf alike, if each window holds whole lines of blocks."""
    numbers = eqn.params["dimension_numbers"]
    indexed = numbers.inserted_window_dims + numbers.operand_batching_dims
    window = [a - q.ndim for a in range(q.ndim) if a not in indexed]
    in_values = dict(zip(window, numbers.update_window_dims, strict=True))
    blocked = q.axis, *shared_axes(q)
    is_whole = all(a in in_values and values.shape[in_values[a]] == q.shape[a] for a in blocked)
    if not is_whole or q.scheme.tensor_scale or spans_matrix(q.scheme):
        return None
    options = {name: eqn.params[name] for name in ("indices_are_sorted", "unique_indices", "mode")}

    def write(q: QuantizedArray, indices: jax.Array, values: jax.Array) -> QuantizedArray:
        new = quantize(values, q.scheme, axis=tuple(in_values[a] for a in blocked))
        (olds, structure), parts = jax.tree.flatten(q), jax.tree.leaves(new)
        pairs = zip(olds, parts, strict=True)
        leaves = [lax.scatter(a, indices, b, numbers, **options) for a, b in pairs]
        return jax.tree.unflatten(structure, leaves)

    return with_out_types(write, jax.tree.map(jax.typeof, q))(q, indices, values)


_WRITES: dict[str, Any] = {"dynamic_update_slice": _update_slice, "scatter": _scatter}
