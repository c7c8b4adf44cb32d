"""Which operands of a layer's products are quantized, and how."""

import dataclasses
import difflib
from typing import NamedTuple

from jaxlowp._checks import check_choice, prefix_errors
from jaxlowp._warnings import warn
from jaxlowp.codec.rounding import MODES, Mode
from jaxlowp.quant.scheme import SCHEME_NAMES, Block, Scheme, SchemeLike, get_scheme


class Operand(NamedTuple):
    scheme: Scheme
    rounding: Mode


class Role(NamedTuple):
    """Which part of a recipe quantizes an array, and whether that is for a backward matmul."""

    operand: str
    backward: bool = False


OperandLike = SchemeLike | tuple[SchemeLike, Mode] | None


@dataclasses.dataclass(frozen=True, init=False)
class Recipe:
    """How a layer's products are quantized. Each part is a scheme, `(scheme, rounding)` or None.

    Args:
        weights: For the operand that is a parameter.
        activations: For the other one, with scales from its own values.
        gradients: For the gradient of the output. With it, the two backward products quantize
            their operands anew, along their own contractions. Without it, they multiply the float
            gradient by the operands of the forward pass.
        hadamard: Whether both operands of the weight's gradient first get a 16-point Hadamard
            transform with fixed random signs, which spreads outliers. It needs `gradients`.

    Examples:
        >>> lp.Recipe(weights="mxfp4", gradients=("mxfp8_e5m2", "stochastic")).gradients.rounding
        'stochastic'
    """

    weights: Operand | None
    activations: Operand | None
    gradients: Operand | None
    hadamard: bool

    def __init__(
        self,
        weights: OperandLike = None,
        activations: OperandLike = None,
        gradients: OperandLike = None,
        *,
        hadamard: bool = False,
    ) -> None:
        given = {"weights": weights, "activations": activations, "gradients": gradients}
        for name, spec in given.items():
            with prefix_errors(name):
                object.__setattr__(self, name, _operand(spec))
        if hadamard and gradients is None:
            raise ValueError("hadamard only serves quantized gradients, and there are none.")
        object.__setattr__(self, "hadamard", bool(hadamard))


def _operand(spec: OperandLike) -> Operand | None:
    if spec is None:
        return None
    scheme, rounding = (
        spec if isinstance(spec, tuple) and len(spec) == 2 else (spec, "nearest_even")
    )
    return Operand(get_scheme(scheme), check_choice("rounding mode", rounding, MODES))


def _fp8_in_blocks(block: Block) -> Scheme:
    return get_scheme("mxfp8", block=block, scale_rule="rceil")


RECIPES = {
    "int8": Recipe("int8", "int8", ("int8", "stochastic")),
    "fp8": Recipe("fp8", "fp8", "fp8"),
    # TransformerEngine's current scaling, and its block scaling.
    "fp8_tensor": Recipe(*(Scheme(element, "tensor") for element in ("e4m3", "e4m3", "e5m2"))),
    "fp8_block": Recipe(_fp8_in_blocks((128, 128)), _fp8_in_blocks(128), _fp8_in_blocks(128)),
    "mxfp8": Recipe("mxfp8", "mxfp8", "mxfp8"),
    "nvfp4": Recipe("nvfp4", "nvfp4", ("nvfp4", "stochastic")),
    # Under square tiles, the forward and the backward product see the same weight.
    "nvfp4_full": Recipe(
        get_scheme("nvfp4", block=(16, 16)), "nvfp4", ("nvfp4", "stochastic"), hadamard=True
    ),
}


def get_recipe(spec: Recipe | str) -> Recipe:
    """Looks up a preset. A scheme is refused with the recipe that its user probably wants."""
    if isinstance(spec, Recipe):
        return spec
    if isinstance(spec, Scheme):
        raise TypeError(f"A recipe is needed here, not a Scheme. {_advice_for(spec.name)}")
    if isinstance(spec, tuple) and spec and isinstance(spec[0], Scheme | str):
        scheme = get_scheme(spec[0])
        raise TypeError(f"A recipe is needed here, not a tuple. {_advice_for(scheme.name)}")
    if isinstance(spec, str) and (name := spec.strip().lower()) not in RECIPES:
        preset, colon, rule = name.partition(":")
        for nearest in difflib.get_close_matches(preset, [*RECIPES, *SCHEME_NAMES], n=1):
            if nearest in SCHEME_NAMES and (colon or nearest not in RECIPES):
                scheme_name = nearest + colon + rule
                raise ValueError(
                    f"Unknown preset {spec!r}: {scheme_name} is a scheme, and a recipe is needed "
                    f"here. {_advice_for(scheme_name)}"
                )
    return RECIPES[check_choice("preset", spec, RECIPES)]


def _advice_for(scheme_name: str) -> str:
    """The name of a scheme that is no preset is the call that builds it, so it needs no quotes."""
    code = scheme_name if scheme_name.startswith("Scheme(") else f'"{scheme_name}"'
    return (
        f"To quantize the weights in it, pass Recipe(weights={code}). The preset recipes also "
        f"quantize activations and gradients: {', '.join(RECIPES)}."
    )


def is_random(recipe: Recipe) -> bool:
    parts = recipe.weights, recipe.activations, recipe.gradients
    return any(part and part.rounding == "stochastic" for part in parts)


def warn_of_shared_scales(recipe: Recipe) -> None:
    """Warns if one token's activations can change how another token's are rounded."""
    if recipe.activations is None:
        return
    scheme = recipe.activations.scheme
    rows = scheme.block[0] if isinstance(scheme.block, tuple) else 1
    if scheme.tensor_scale or scheme.block == "tensor" or rows > 1:
        warn(
            f"Activations in {scheme.name} share a scale between tokens. So a token's output "
            "depends on later tokens and on the rest of its batch, even in a causal model. The MX "
            "schemes, int8 and fp8 scale each token by itself."
        )
