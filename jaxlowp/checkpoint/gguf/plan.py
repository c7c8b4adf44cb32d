"""Which tensors of a GGUF file are quantized, and why each other one is kept."""

from collections.abc import Mapping, Sequence

from jaxlowp._warnings import warn
from jaxlowp.checkpoint.folder_plan import SchemePlan, reasons_to_keep, tables_among
from jaxlowp.checkpoint.gguf.blocks import kind_of
from jaxlowp.checkpoint.gguf.header import block_size
from jaxlowp.checkpoint.reading import Stored
from jaxlowp.quant.scheme import Scheme, get_scheme


def plan(
    weights: dict[str, Stored], scheme: Scheme | None, skip: Sequence[str], config: Mapping
) -> SchemePlan:
    """Plans the layers' weights. Without a scheme they stay float."""
    kept = reasons_to_keep(weights, skip)
    names = [name for name in weights if name not in kept]
    if scheme is None:
        return {}, kept | dict.fromkeys(names, "as asked")
    schemes, misfits = _fit(weights, names, scheme)
    if not schemes:
        cause = next(iter(misfits.values()), "it is skipped")
        raise ValueError(f"Nothing is left to quantize: for each of the layers' matrices, {cause}.")
    if scheme.tensor_scale:
        schemes |= _without_tensor_scales(list(schemes), scheme, config)
    return schemes, kept | misfits


def _without_tensor_scales(names: list[str], scheme: Scheme, config: Mapping) -> dict[str, Scheme]:
    """Picks another scheme for the MLPs in which llama.cpp misapplies tensor scales.

    It leaves them out for Qwen2, and otherwise applies them to the bias too.
    """
    family, mlp = config["model_type"], [name for name in names if ".mlp." in name]
    if not mlp or not (family == "qwen2" or (family == "llama" and config.get("mlp_bias"))):
        return {}
    warn(
        f"llama.cpp misapplies nvfp4's tensor scales in the MLPs of {family}"
        f"{' with mlp_bias' * (family == 'llama')}, so those are in iq4_nl, of the same size."
    )
    return dict.fromkeys(mlp, get_scheme("iq4_nl:mse" if scheme.scale_rule == "mse" else "iq4_nl"))


def table_plan(weights: dict[str, Stored], scheme: Scheme, kept: dict[str, str]) -> SchemePlan:
    """Plans the embedding and the head."""
    if scheme.tensor_scale:
        raise ValueError(
            f"--embedding cannot be {scheme.name}, whose tensor scale llama.cpp would leave out."
        )
    return _fit(weights, tables_among(kept), scheme)


def _fit(weights: dict[str, Stored], names: list[str], scheme: Scheme) -> SchemePlan:
    values, _ = block_size(kind_of(scheme))
    misfits = [name for name in names if weights[name].spec.shape[1] % values]
    schemes = {name: scheme for name in names if name not in misfits}
    return schemes, dict.fromkeys(misfits, f"blocks of {values} do not divide its rows")
