"""Checks where a loss scaler is in an optimizer, which only the whole state shows."""

from collections import OrderedDict

import jax

from jaxlowp._types import Tree
from jaxlowp._warnings import warn
from jaxlowp.quant.array import is_quantized
from jaxlowp.training.dtypes import is_inexact
from jaxlowp.training.loss_scale import LossScaleState

# optax's states go by name, as it does not export them all.
# These wrappers read the gradients themselves, or give the scaler only some of them.
_BYPASSING = {
    "ApplyIfFiniteState": "apply_if_finite",
    "ConditionallyTransformState": "conditionally_transform",
    "GaLoreState": "galore",
    "MaskedState": "masked",
    "MechanicState": "mechanize",
    "SAMState": "sam",
}
_OBSERVERS = ("MonitorState", "ReduceLROnPlateauState", "SnapshotState")
_LINE_SEARCHES = ("ScaleByBacktrackingLinesearchState", "ScaleByZoomLinesearchState")
_REMEDY = "Wrap the whole optimizer in dynamic_loss_scale, or put that first in the chain."


def is_scaler(node: Tree) -> bool:
    return isinstance(node, LossScaleState)


def scalers(tree: Tree) -> list[LossScaleState]:
    outer = filter(is_scaler, jax.tree.leaves(tree, is_leaf=is_scaler))
    return [found for state in outer for found in (state, *scalers(state.inner_state))]


def check_placement(state: Tree) -> None:
    """Refuses an optimizer that gets scaled gradients, and warns of anything else that does."""
    exposed = []
    while not is_scaler(state):
        kind, parts = _kind(state), _children(state)
        if kind == "MultiStepsState":
            raise ValueError(
                "The loss scaler is inside MultiSteps, whose running sum never recovers from an "
                "overflow. Write dynamic_loss_scale(optax.MultiSteps(...))."
            )
        if kind == "PartitionState":
            parts = [masked.inner_state for masked in state.inner_states.values()]
        position = next(i for i, part in enumerate(parts) if scalers(part))
        before, own, after = parts[:position], parts[position], parts[position + 1 :]
        if kind == "PartitionState":  # a part with an empty state is taken for `set_to_zero`
            if others := [part for part in before + after if _kind(part) != "EmptyState"]:
                _refuse_optimizers(others, "in another part of a partition")
                exposed.append("the other parts of a partition")
        elif type(state) in (tuple, OrderedDict):  # `chain` and `named_chain`
            if before:
                _refuse_optimizers(before, "before it in a chain")
                exposed.append("the elements before it in a chain")
            if any(map(_is_line_search, jax.tree.leaves(after, _is_line_search))):
                warn(
                    "A line search after the loss scaler in a chain is given grad= as it is, still "
                    "scaled, and the loss of skipped steps. Put it inside dynamic_loss_scale."
                )
        elif kind in _BYPASSING:
            exposed.append(f"{_BYPASSING[kind]}, which is around it")
        state = own
    if exposed:
        warn(
            "Gradients that the loss scaler has not yet unscaled or checked go to "
            f"{' and '.join(dict.fromkeys(exposed))}. {_REMEDY}"
        )


def _refuse_optimizers(states: list[Tree], place: str) -> None:
    if any(map(_is_optimizer, states)):
        raise ValueError(
            f"The loss scaler must see the gradients first, but an optimizer is {place}. That "
            f"would learn from scaled and infinite gradients. {_REMEDY}"
        )


def _is_optimizer(state: Tree) -> bool:
    """Whether optax keeps floats in it, such as moments. A user's own may be a mere record."""
    if _kind(state) in _OBSERVERS:
        return False
    if hasattr(state, "hyperparams") or _kind(state) == "MaskedState":
        return _is_optimizer(getattr(state, "inner_state", None))
    if _kind(state) != "PartitionState" and type(state).__module__.startswith("optax"):
        return any(map(is_inexact, jax.tree.leaves(state, is_quantized)))
    return any(map(_is_optimizer, _children(state)))


def _is_line_search(node: Tree) -> bool:
    return _kind(node) in _LINE_SEARCHES


def _kind(node: Tree) -> str:
    return type(node).__name__


def _children(node: Tree) -> list[Tree]:
    return [x for x in jax.tree.leaves(node, lambda child: child is not node) if x is not node]
