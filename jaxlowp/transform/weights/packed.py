"""The rules of `quantized` and `quantization_aware`: products that read packed weights."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim
from jax.extend.core import JaxprEqn

from jaxlowp._jax import calls
from jaxlowp._jax.compat import vary, varying_axes
from jaxlowp._jax.jaxprs import bind_equation, is_inexact_type, operand_types, result_types
from jaxlowp._types import DimensionNumbers, Precision, Tree
from jaxlowp.backends.xla import Xla, operand_dtype, scales_factor_out
from jaxlowp.codec.dtypes import is_float
from jaxlowp.ops.convert import straight_through
from jaxlowp.ops.meshes import result_type, with_out_types
from jaxlowp.ops.primitives import dispatch_to_backend
from jaxlowp.ops.products.backward import backward_product, with_rounded_gradient
from jaxlowp.ops.products.eight_bit import (
    Bilinear,
    eight_bit_product,
    multiplies_in_8_bits,
    quantizes_gradients,
)
from jaxlowp.ops.products.forward import (
    Layer,
    maybe_quantize,
    quantize_operand,
    straight_through_dot,
)
from jaxlowp.ops.products.layers import layer_product
from jaxlowp.ops.products.ragged import ragged_product
from jaxlowp.ops.products.rotated import in_rotated_space
from jaxlowp.ops.products.shards import Shard
from jaxlowp.ops.quantize import dequantize
from jaxlowp.program.selection import full_precision_call
from jaxlowp.quant import views
from jaxlowp.quant.array import AnyArray, QuantizedArray, is_quantized
from jaxlowp.quant.contraction import Contraction, inverse, swapped_precision
from jaxlowp.quant.recipe import Recipe, Role
from jaxlowp.transform.autocast.gathered import from_narrow_p
from jaxlowp.transform.autocast.interpreter import Gradient, narrow_products
from jaxlowp.transform.autocast.primitive import narrowed_p
from jaxlowp.transform.core.boxes import Value, is_box, unwrap
from jaxlowp.transform.weights.box import Weight, is_weight
from jaxlowp.transform.weights.follow import WeightFollower, are_floats
from jaxlowp.transform.weights.pending import quantized_for


@dataclasses.dataclass(frozen=True)
class Packed(WeightFollower):
    """Multiplies each weight under the recipe that it carries."""

    def equation(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        if any(map(is_weight, inputs)) and full_precision_call(eqn):
            inputs = [_spared(x) if is_weight(x) else x for x in inputs]
        if any(is_weight(x) and x.pending for x in inputs):
            with eqn.ctx.manager:
                inputs = list(quantized_for(eqn, inputs, self.looping))
        return super().equation(eqn, inputs)

    def backward_rule(self, inputs: list[Value]) -> Callable[[Callable, list], Tree]:
        trained = [
            x for x in inputs if is_weight(x) and x.floats is not None and x.recipe.gradients
        ]
        if self.linear or not trained:
            return super().backward_rule(inputs)
        recipes = tuple(dict.fromkeys((w.type.size, w.recipe) for w in trained))
        return CustomBackward(
            recipes, linear=True, looping=self.looping, notes=self.notes
        ).pull_back

    def apply(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
        if eqn.primitive is narrowed_p:
            return self._narrowed(eqn, inputs)
        if eqn.primitive is from_narrow_p:
            return inputs[:1]
        if eqn.primitive.name == "all_gather":
            return self._all_gathered(eqn, *inputs)
        return super().apply(eqn, inputs)

    def product(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
        match eqn.primitive.name:
            case "dot_general":
                return self._dot(eqn, *inputs)
            case "ragged_dot_general":
                return self._ragged(eqn, *inputs)
        return self._convolution(eqn, *inputs)

    def _recipe(self, weight: Weight) -> Recipe:
        return Recipe() if self.linear else weight.recipe

    def _narrowed(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        """A product that `autocast` has already rewritten."""
        matmul = eqn.params["matmul"]
        if matmul.copy_of is not None:
            inputs = inputs[:-1]
        leaves, structure = jax.tree.flatten(inputs)
        gradients = {id(inputs[side]) for side in matmul.gradients}

        def product(*leaves: jax.Array) -> Sequence[Value]:
            operands = jax.tree.unflatten(structure, leaves)
            if matmul.mapped:
                return [self.call(matmul.vmapped(matmul.as_written), *operands)]
            return self.equation(matmul.eqn, operands)

        boxed = [Gradient(x) if id(x) in gradients else x for x in leaves]
        outputs = narrow_products(product, matmul.casts, *boxed)
        return [y.astype(like.dtype) for y, like in zip(outputs, result_types(eqn), strict=True)]

    def _as_cast(self, w: Value, eqn: JaxprEqn) -> Value:
        """Decodes a weight whose narrowing cast would otherwise be lost.

        A matmul that applies the scales afterwards never forms the weight's values, so it cannot
        round them.
        """
        if not (is_weight(w) and w.narrowed and w.packed is not None):
            return w
        widest = max(aval.dtype.itemsize for aval in operand_types(eqn)[:2])
        widened = widest > w.packed.dtype.itemsize
        return self.decoded(w, eqn) if widened and scales_factor_out(w.packed, ()) else w

    def _dot(self, eqn: JaxprEqn, a: Value, b: Value) -> list[jax.Array] | None:
        like = result_types(eqn)[0]
        axes = Contraction.of(eqn.params["dimension_numbers"], *operand_types(eqn))
        weights = [(x, axes.contracting[side]) for side, x in enumerate((a, b)) if is_weight(x)]
        if not any(w.runs_along_a_leaf(contracting) for w, contracting in weights):
            return None
        a, b = self._as_cast(a, eqn), self._as_cast(b, eqn)
        for side, w in enumerate((a, b)):
            if is_weight(w):
                summed, alone = axes.contracting[side], len(weights) == 1
                recipe = self._recipe(w) if alone else Recipe()
                native = w.packed is not None and multiplies_in_8_bits(
                    recipe.activations, w.packed, summed
                )
                operands = _operands(w, recipe, native, (a, b)[1 - side])
                self.note_use(w, "product", summed, alone=alone, operands=operands)
        precision = _one_if_same(eqn.params["precision"])
        if len(weights) == 2:

            def multiply(a: Weight, b: Weight) -> jax.Array:
                settings = axes.numbers, precision, like.dtype, (a.floats, b.floats)
                return straight_through_dot(_operand(a), _operand(b), *settings)

            return [with_out_types(multiply, like)(a, b)]
        order = tuple(range(like.ndim))
        if is_weight(a):
            (axes, order), a, b = axes.swapped(), b, a
            precision = swapped_precision(precision)
        floats, packed, shard = b.floats, b.packed, b.shard
        # XLA cancels the two transposes, and cannot fold one into a kernel.
        if _is_transposed(b):
            axes, back = axes.transposed()
            floats, packed = (None if v is None else v.mT for v in (floats, packed))
            order, rank = tuple(back[axis] for axis in order), b.type.ndim
            shard = shard and shard.transpose((*range(rank - 2), rank - 1, rank - 2))
        like = result_type(lambda y: y.transpose(inverse(order)), like)
        layer = Layer(self._recipe(b), axes, precision, like)
        return [layer_product(jnp.asarray(a), floats, packed, None, layer, shard).transpose(order)]

    def _ragged(
        self, eqn: JaxprEqn, x: Value, w: Value, sizes: Value, *rest: Value
    ) -> list[jax.Array] | None:
        numbers, like = eqn.params["ragged_dot_dimension_numbers"], result_types(eqn)[0]
        (left, right), (batch, _) = numbers.dot_dimension_numbers
        ranks = [aval.ndim for aval in operand_types(eqn)]
        axes = map(tuple, (left, numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions))
        usual = ranks == [2, 3, 1] and list(axes) == [(1,), (0,), (0,)] and not batch
        if not (usual and is_weight(w)) or is_symbolic_dim(like.size) or not like.size:
            return None
        w, recipe, op = self._as_cast(w, eqn), self._recipe(w), Bilinear.of(eqn)
        x, sizes = jnp.asarray(self.unbox(x, eqn)), jnp.asarray(sizes)
        native = op.supports(recipe, w.packed)
        self.note_use(w, "ragged product", right, operands=_operands(w, recipe, native, x))
        if native and w.floats is not None:
            return [_in_eight_bits(x, w, sizes, op, recipe)]
        w = self.repacked(w, views.sliceable, eqn)
        precision = _one_if_same(eqn.params["precision"])

        def product(x: jax.Array, w: Weight, sizes: jax.Array) -> jax.Array:
            given = x, recipe.activations, w.floats, w.packed
            x, operand, floats, packed = in_rotated_space(*given, ((1,), tuple(right)))
            rounded = maybe_quantize(x, operand, -1, None, Role("activations"))
            w = w.replace(
                floats=floats, packed=packed, dtype=x.dtype if packed is not w.packed else w.dtype
            )
            # Decode all experts. Training needs the gradient of each, and older JAX cannot
            # transpose the loop over tiles.
            if w.packed is None or w.floats is not None or self.linear:
                seen = straight_through(x, dequantize(rounded)) if is_quantized(rounded) else x
                settings = numbers, eqn.params["precision"], like.dtype
                return lax.ragged_dot_general(seen, w.values(), sizes, *settings)
            per_expert = ((1,), (right[0] - 1,)), ((), ())
            return _routed(x, rounded, w.packed, sizes, per_expert, precision, like.dtype)

        y = with_out_types(product, like)(x, w, sizes)
        return [_rounding_gradient(y, recipe, -1)]

    def _convolution(self, eqn: JaxprEqn, x: Value, w: Value) -> list[jax.Array] | None:
        if not is_weight(w):
            return None
        numbers, recipe = eqn.params["dimension_numbers"], self._recipe(w)
        x = jnp.asarray(self.unbox(x, eqn))
        _, features, *window = numbers.rhs_spec
        native = (op := Bilinear.of(eqn)).supports(recipe, w.packed)
        self.note_use(
            w, "convolution", [features], window, operands=_operands(w, recipe, native, x)
        )
        if native:
            return [_in_eight_bits(x, w, None, op, recipe)]
        if recipe.activations:
            rounded = quantize_operand(
                x, recipe.activations, numbers.lhs_spec[1], None, Role("activations")
            )
            x = straight_through(x, dequantize(rounded))
        waits = w.packed is not None and not (self.linear or w.packed.scheme.hadamard)
        kernel = w.values(_decoded_after(w.packed, x) if waits else None)
        return [_rounding_gradient(bind_equation(eqn, x, kernel)[0], recipe, numbers.out_spec[1])]

    def _all_gathered(self, eqn: JaxprEqn, w: Weight) -> list[Weight] | None:
        axis = eqn.params["all_gather_dimension"]
        if not eqn.params["tiled"]:
            return None
        # The factor may differ between the shards.
        w = self.repacked(self.for_custom_rule(w, eqn), lambda q: views.joinable(q, axis), eqn)
        gathered = jax.tree.map(lambda x: bind_equation(eqn, vary(x, varying_axes(w.type)))[0], w)
        shard = None
        if w.floats is not None and w.recipe.gradients:
            names, groups = eqn.params["axis_name"], eqn.params["axis_index_groups"]
            shard = Shard(lax.stop_gradient(w.floats), axis, names, groups)
        return [gathered.replace(untouched=False, shard=shard)]


@dataclasses.dataclass(frozen=True)
class CustomBackward(Packed):
    """Quantizes the matmuls in the backward rule of a `custom_vjp`. Its gradients are boxed.

    Attributes:
        recipes: The size and recipe of each trained weight. A matmul that makes so many values of a
            gradient and a plain array computes that weight's gradient.
    """

    recipes: tuple[tuple[int, Recipe], ...]

    def pull_back(self, pullback: Callable, gradients: list) -> Tree:
        boxed = [Gradient(g) if is_float(g.dtype) else g for g in gradients]
        return jax.tree.map(unwrap, self.call(operator.call, pullback, boxed), is_leaf=is_box)

    def applies_to(self, eqn: JaxprEqn, inputs: list[Value]) -> bool:
        return any(map(is_box, inputs))

    def unbox(self, x: Value, eqn: JaxprEqn | None) -> Value:
        return super().unbox(unwrap(x), eqn)

    def apply(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
        sides = [side for side, x in enumerate(inputs) if isinstance(x, Gradient)]
        plain = list(map(unwrap, inputs))
        outputs: Sequence[Value] | None = None
        if eqn.primitive.name == "dot_general" and len(sides) == 1 and are_floats(eqn):
            outputs = self._gradient_product(eqn, plain, 1 - sides[0])
        if outputs is None and any(map(is_weight, inputs)):
            outputs = super().apply(eqn, plain)
        if not sides or (outputs is None and calls.is_opaque(eqn)):
            return outputs
        outputs = self.run_unchanged(eqn, plain) if outputs is None else outputs
        pairs = zip(outputs, result_types(eqn), strict=True)
        return [Gradient(y) if is_inexact_type(like) and not is_box(y) else y for y, like in pairs]

    def _gradient_product(self, eqn: JaxprEqn, inputs: list[Value], side: int) -> list | None:
        """Multiplies a gradient by the operand on that side."""
        other, (like,) = inputs[side], result_types(eqn)
        if is_weight(other):
            part, recipe = "weights", other.recipe if other.floats is not None else None
            other = other.replace(packed=None).values() if recipe else other
        else:
            part, recipe = "activations", dict(self.recipes).get(like.size)
        if not (recipe and recipe.gradients):
            return None
        axes = Contraction.of(eqn.params["dimension_numbers"], *operand_types(eqn))
        layer = Layer(recipe, axes, _one_if_same(eqn.params["precision"]), like)
        if side:
            return [backward_product(inputs[0], other, ("gradients", part), layer)]
        return [backward_product(other, inputs[1], (part, "gradients"), layer)]


def _spared(w: Weight) -> Weight:
    w = w.replace(recipe=Recipe(), spared=True)
    return w if w.floats is None else w.replace(packed=None, pending=())


def _operands(w: Weight, recipe: Recipe, native: bool, other: Value) -> str:
    """What `explain` says that a weight is multiplied as."""
    like = other.type if is_weight(other) else jax.typeof(other)
    left = recipe.activations.scheme.name if recipe.activations else like.dtype.name
    right = w.dtype.name if w.packed is None else w.packed.scheme.name
    return f"{left} @ {right} in {'8 bits' if native else operand_dtype(like, w.type).name}"


def _in_eight_bits(
    x: jax.Array, w: Weight, sizes: jax.Array | None, op: Bilinear, recipe: Recipe
) -> jax.Array:
    y = eight_bit_product(x, w.floats, w.packed, sizes, op, recipe)
    return y if quantizes_gradients(recipe) else _rounding_gradient(y, recipe, op.in_result[1])


@functools.partial(jax.jit, static_argnames=("numbers", "precision", "dtype"))
def _routed(
    x: jax.Array,
    rounded: AnyArray,
    experts: QuantizedArray,
    sizes: jax.Array,
    numbers: DimensionNumbers,
    precision: Precision,
    dtype: np.dtype,
) -> jax.Array:
    """Multiplies each row of `rounded`, the quantized `x`, by its packed expert."""

    def tile(rows: tuple, expert: QuantizedArray) -> jax.Array:
        return straight_through_dot(rows[1], expert, numbers, precision, dtype, (rows[0], None))

    return ragged_product((x if is_quantized(rounded) else None, rounded), experts, sizes, tile)


def _is_transposed(w: Weight) -> bool:
    """Whether the weight's last two axes are swapped relative to how they are stored."""
    return w.packed is not None and w.sources[0].along(w.type.ndim)[-2:] == ((-1,), (-2,))


def _operand(w: Weight) -> Value:
    return w.floats if w.packed is None else w.packed


def _one_if_same(precision: Precision) -> Precision:
    if not isinstance(precision, tuple) or isinstance(precision, lax.DotAlgorithm):
        return precision
    return precision[0] if precision[0] == precision[1] else precision


def _rounding_gradient(y: jax.Array, recipe: Recipe, axis: int) -> jax.Array:
    return with_rounded_gradient(y, recipe.gradients, axis) if recipe.gradients else y


@jax.jit
def _decoded_after(q: QuantizedArray, x: jax.Array) -> jax.Array:
    def decode(backend: Xla, q: QuantizedArray, x: jax.Array) -> jax.Array:
        return backend.dequantize(backend.ordered_after(q, x), q.dtype)

    return dispatch_to_backend(decode, q, x)
