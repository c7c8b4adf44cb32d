"""The rules that keep a weight packed up to the product or lookup that uses it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim
from jax.extend.core import JaxprEqn

from jaxlowp._compat import vary, varying_axes
from jaxlowp._types import Precision
from jaxlowp.codec.dtypes import is_float
from jaxlowp.ops import layers
from jaxlowp.ops.backward import with_quantized_backward
from jaxlowp.ops.convert import straight_through
from jaxlowp.ops.meshes import fitted, on_auto_axes, result_type
from jaxlowp.ops.primitives import scheduled
from jaxlowp.ops.quantize import dequantize
from jaxlowp.ops.ragged import ragged_product
from jaxlowp.quant import views
from jaxlowp.quant.array import QuantizedArray, is_quantized
from jaxlowp.quant.contraction import Contraction, inverse, swapped_precision
from jaxlowp.quant.recipe import Recipe
from jaxlowp.transform.autocast import NARROWED, Autocast
from jaxlowp.transform.interpreter import Interpreter
from jaxlowp.transform.jaxprs import bind, operand_types, result_types
from jaxlowp.transform.moves import Move, Slice, Take, Transpose, as_moves, move_array
from jaxlowp.transform.weights import Value, Weight, decode, is_weight, move_origins, move_packed

_SHARDINGS = {"sharding_constraint": "sharding"} | dict.fromkeys(
    ["reshard", "mesh_cast"], "dst_sharding"
)
_MOST_LAYERS = 128  # in a loop, one row of a longer array is a lookup, not a layer's bias


@dataclasses.dataclass(frozen=True)
class Packed(Interpreter):
    """Each weight brings its recipe. A rule that returns None has its weights decoded."""

    def concerns(self, eqn: JaxprEqn, inputs: list[Value]) -> bool:
        return any(map(is_weight, inputs))

    def apply(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        outputs: Sequence[Value] | None
        match eqn.primitive.name:
            case NARROWED.name:
                outputs = self._narrowed(eqn.params["eqn"], eqn.params["dtype"], inputs)
            case "dot_general":
                outputs = self._product(eqn, *inputs)
            case "ragged_dot_general":
                outputs = self._ragged(eqn, *inputs)
            case "conv_general_dilated":
                outputs = self._convolution(eqn, *inputs)
            case "all_gather":
                outputs = _all_gathered(eqn, *inputs)
            case "optimization_barrier":
                leaves, structure = jax.tree.flatten(inputs)
                outputs = jax.tree.unflatten(structure, bind(eqn, *leaves))
            case _:
                outputs = self._moved(eqn, *inputs)
        return bind(eqn, *(decode(x, eqn) for x in inputs)) if outputs is None else outputs

    def _recipe(self, weight: Weight) -> Recipe:
        return Recipe() if self.linear else weight.source.recipe

    def _narrowed(self, eqn: JaxprEqn, dtype: np.dtype, inputs: list[Value]) -> Sequence[Value]:
        leaves, structure = jax.tree.flatten(inputs)
        return Autocast(dtype).call(
            lambda *x: self.apply(eqn, jax.tree.unflatten(structure, x)), *leaves
        )

    def _product(self, eqn: JaxprEqn, a: Value, b: Value) -> list[jax.Array] | None:
        types, like = operand_types(eqn), result_types(eqn)[0]
        axes = Contraction.of(eqn.params["dimension_numbers"], *types)
        summed = {
            side: x.origins_of(axes.summed[side]) for side, x in enumerate((a, b)) if is_weight(x)
        }
        if not any(summed.values()) or not _are_floats(eqn):
            return None
        for side, origins in summed.items():
            (a, b)[side].note("product", origins)
        precision = _one_if_same(eqn.params["precision"])
        if len(summed) == 2:
            multiply = functools.partial(
                layers.dot, numbers=axes.numbers, precision=precision, dtype=like.dtype
            )
            product = on_auto_axes(functools.partial(layers.straight_product, multiply), like)
            return [product((a.floats, b.floats), (_operand(a), _operand(b)))]
        order = tuple(range(like.ndim))
        if is_weight(a):
            (axes, order), a, b = axes.swapped(), b, a
            precision = swapped_precision(precision)
        if _is_turned(b):  # XLA cancels the two transpositions, and cannot fold one into a kernel
            axes, back = axes.transposed()
            floats, packed = (None if v is None else v.mT for v in (b.floats, b.packed))
            b = dataclasses.replace(b, floats=floats, packed=packed)
            order = tuple(back[axis] for axis in order)
        like = result_type(lambda y: y.transpose(inverse(order)), like)
        layer, product = layers.Layer(self._recipe(b), axes, precision, like), layers.layer_product
        if layer.recipe.gradients:
            product = functools.partial(with_quantized_backward, product)
        return [product(jnp.asarray(a), b.floats, b.packed, None, layer).transpose(order)]

    def _ragged(
        self, eqn: JaxprEqn, x: Value, w: Value, sizes: Value, *rest: Value
    ) -> list[jax.Array] | None:
        numbers, like = eqn.params["ragged_dot_dimension_numbers"], result_types(eqn)[0]
        (left, right), (batch, _) = numbers.dot_dimension_numbers
        ranks = [kind.ndim for kind in operand_types(eqn)]
        axes = [
            tuple(a) for a in (left, numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions)
        ]
        usual = ranks == [2, 3, 1] and axes == [(1,), (0,), (0,)] and not batch
        if (
            not (usual and is_weight(w) and _are_floats(eqn))
            or is_symbolic_dim(like.size)
            or not like.size
        ):
            return None
        w.note("ragged product", w.origins_of(right))
        w, recipe = w.repacked(views.layered, eqn), self._recipe(w)
        per_expert = functools.partial(
            layers.dot,
            numbers=(((1,), (right[0] - 1,)), ((), ())),
            precision=_one_if_same(eqn.params["precision"]),
            dtype=like.dtype,
        )

        def tile(rows: tuple, expert: QuantizedArray) -> jax.Array:
            return layers.straight_product(per_expert, (rows[0], None), (rows[1], expert))

        def product(x: jax.Array, w: Weight, sizes: jax.Array) -> jax.Array:
            low = layers.rounded(x, recipe.activations, -1, None)
            seen = straight_through(x, dequantize(low)) if is_quantized(low) else x
            dense = functools.partial(
                lax.ragged_dot_general,
                group_sizes=sizes,
                ragged_dot_dimension_numbers=numbers,
                precision=eqn.params["precision"],
                preferred_element_type=like.dtype,
            )
            # Training needs the experts' gradient whole, and old JAX cannot transpose the loop.
            if w.packed is None or w.floats is not None or self.linear:
                return dense(seen, w.values())
            return ragged_product((x, low), w.packed, sizes, tile)

        y = on_auto_axes(product, like)(jnp.asarray(decode(x, eqn)), w, jnp.asarray(sizes))
        return [_rounding_gradient(y, recipe, -1)]

    def _convolution(self, eqn: JaxprEqn, x: Value, w: Value) -> list[jax.Array] | None:
        if not (is_weight(w) and _are_floats(eqn)):
            return None
        numbers, recipe, x = (
            eqn.params["dimension_numbers"],
            self._recipe(w),
            jnp.asarray(decode(x, eqn)),
        )
        _, features, *window = numbers.rhs_spec
        w.note("convolution", w.origins_of([features]) + w.origins_of(window))
        if recipe.activations:
            low = layers.quantized(x, recipe.activations, numbers.lhs_spec[1], None)
            x = straight_through(x, dequantize(low))
        if w.packed is None or self.linear:
            kernel = w.values()
        else:
            kernel = w.values(_decoded_after(w.packed, x))
        return [_rounding_gradient(bind(eqn, x, kernel)[0], recipe, numbers.out_spec[1])]

    def _moved(self, eqn: JaxprEqn, w: Value, *indices: Value) -> list[Value] | None:
        if not is_weight(w) or any(map(is_weight, indices)) or not _keeps_values(eqn):
            return None
        if (plans := as_moves(eqn, indices)) is None:
            return None
        floats = [None] * len(plans) if w.floats is None else bind(eqn, w.floats, *indices)
        if (lookup := self._as_lookup(eqn, w, plans[0])) is not None:
            row = [a for a in lookup[0].order[1:] if w.type.shape[a] > 1]
            w.note("lookup", w.origins_of(row[-1:]))
            if len(row) <= 1:  # matrices stay packed, as experts that are gathered for a product
                rows = None if w.packed is None else _rows(w.packed, lookup, eqn)
                return [dataclasses.replace(w, floats=floats[0]).values(rows)]
            if not np.isnan(_fill_value(eqn)):
                return None
        outputs: list[Weight] = []
        for moves, moved, like in zip(plans, floats, result_types(eqn), strict=True):
            if any(map(is_symbolic_dim, like.shape)):
                return None
            packed = _constrained(w.packed, eqn)
            if packed is not None and (packed := move_packed(packed, moves, like)) is None:
                # The products after it still follow the recipe.
                moved = bind(eqn, decode(w, eqn), *indices)[len(outputs)]
            origins = move_origins(w, moves)
            outputs.append(Weight(moved, packed, w.source, like.dtype, origins, False))
        return outputs

    def _as_lookup(self, eqn: JaxprEqn, w: Weight, moves: list[Move]) -> list[Value] | None:
        """The moves as a `Transpose`, a `Take` and others, if they look up entries of a table."""
        if eqn.primitive.name == "gather":
            return moves
        match moves:
            case [Slice(axis, jax.core.Tracer() as start, 1)] if w.type.ndim == 2:
                if not self.looping or w.type.shape[axis] > _MOST_LAYERS:
                    turn = Transpose((axis, 1 - axis))
                    return [turn, Take(start[None]), turn]
        return None


def _all_gathered(eqn: JaxprEqn, w: Weight) -> list[Weight] | None:
    axis = eqn.params["all_gather_dimension"]
    if not eqn.params["tiled"]:
        return None
    w = w.repacked(lambda q: views.joinable(q, axis), eqn)
    return [jax.tree.map(lambda x: bind(eqn, vary(x, varying_axes(w.type)))[0], w)]


def _is_turned(w: Weight) -> bool:
    """Whether its last two axes are the other way round from how they are stored."""
    return w.packed is not None and w.own_origins()[-2:] == ((-1,), (-2,))


def _operand(w: Weight) -> Value:
    return w.floats if w.packed is None else w.packed


def _are_floats(eqn: JaxprEqn) -> bool:
    types = operand_types(eqn)[:2] + result_types(eqn)
    return all(is_float(kind.dtype) and kind.dtype.itemsize > 1 for kind in types)


def _one_if_same(precision: Precision) -> Precision:
    if not isinstance(precision, tuple) or isinstance(precision, lax.DotAlgorithm):
        return precision
    return precision[0] if precision[0] == precision[1] else precision


def _rounding_gradient(y: jax.Array, recipe: Recipe, axis: int) -> jax.Array:
    return layers.with_rounded_gradient(y, recipe.gradients, axis) if recipe.gradients else y


@jax.jit
def _decoded_after(q: QuantizedArray, x: jax.Array) -> jax.Array:
    return scheduled(lambda backend, q, x: backend.dequantize(backend.after(q, x), q.dtype), q, x)


def _keeps_values(eqn: JaxprEqn) -> bool:
    """Whether packed data can stand for the result, should the equation be a move or a cast."""
    match eqn.primitive.name:
        case "convert_element_type":
            return _are_floats(eqn)
        case "reduce_precision":
            own = jnp.finfo(result_types(eqn)[0].dtype)
            return (
                eqn.params["exponent_bits"] >= own.nexp and eqn.params["mantissa_bits"] >= own.nmant
            )
        case "device_put":
            return not any(eqn.params["devices"])
    return True


def _constrained(q: QuantizedArray | None, eqn: JaxprEqn) -> QuantizedArray | None:
    """Gives each leaf the sharding that an equation gives the weight."""
    name = _SHARDINGS.get(eqn.primitive.name, "")
    if not isinstance(sharding := eqn.params.get(name), jax.NamedSharding):
        return q
    return jax.tree.map(lambda x: bind(eqn, x, **{name: fitted(sharding, x.shape)})[0], q)


def _fill_value(eqn: JaxprEqn) -> float:
    value = eqn.params.get("fill_value")
    return np.nan if value is None else float(value)


def _rows(table: QuantizedArray, moves: list[Any], eqn: JaxprEqn) -> jax.Array:
    (turn, take, *rest), like = moves, result_types(eqn)[0]

    def look_up(table: QuantizedArray, take: Take) -> jax.Array:
        rows = views.transposed(table, turn.order)[take.ids].astype(like.dtype)
        if take.valid is not None:
            valid = lax.expand_dims(take.valid, range(take.valid.ndim, rows.ndim))
            rows = jnp.where(valid, rows, _fill_value(eqn))
        return move_array(rows, rest)

    return on_auto_axes(look_up, like)(table, take)
