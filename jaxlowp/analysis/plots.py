"""Plots, with the `plot` extra. Each draws on `ax`, or on a new figure, and returns the Axes."""

from typing import TYPE_CHECKING, SupportsFloat

import jax
import numpy as np

from jaxlowp._checks import import_extra
from jaxlowp._display import printable
from jaxlowp._types import Tree
from jaxlowp.analysis.audit import AuditReport
from jaxlowp.analysis.report import Report
from jaxlowp.codec.arrays import decode
from jaxlowp.formats import Format
from jaxlowp.formats.names import FormatLike, get_format
from jaxlowp.program.sites import short_place
from jaxlowp.quant.paths import is_float_array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "error_against_bits",
    "format_values",
    "gradient_range",
    "layer_ranges",
    "loss_scale_history",
]


def _axes(ax: "Axes | None", height: float = 3.6) -> "Axes":
    if ax is None:
        pyplot = import_extra("matplotlib.pyplot", "plot")
        _, ax = pyplot.subplots(figsize=(7, height), layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def format_values(*formats: FormatLike, ax: "Axes | None" = None) -> "Axes":
    """Marks the positive finite values of each format on a logarithmic axis.

    A format of more than 16 bits is thinned out, to marks that still run together.

    Examples:
        >>> ax = lp.plots.format_values("e2m1", "e3m2", "e4m3")
    """
    if not (chosen := [get_format(spec) for spec in formats]):
        raise ValueError("Name at least one format.")
    ax = _axes(ax)
    for row, fmt in enumerate(chosen):
        # Of a wide format, the lowest codes are the only ones that can be told apart.
        count, step = 1 << fmt.bits, 1 << max(fmt.bits - 16, 0)
        lowest = np.geomspace(1, count - 1, 4096).astype(np.uint32)
        codes = np.union1d(np.arange(0, count, step).astype(np.uint32), lowest)
        with np.errstate(invalid="ignore"):
            values = np.asarray(decode(codes, fmt), np.float64)
        values = np.unique(values[np.isfinite(values) & (values > 0)])
        subnormal = values < fmt.smallest_normal
        for part, color, label in ((~subnormal, "C0", "normal"), (subnormal, "C1", "subnormal")):
            if part.any():
                new = label not in ax.get_legend_handles_labels()[1]
                ax.vlines(values[part], row - 0.3, row + 0.3, color, lw=0.8, label=label * new)
    ax.set_xscale("log", base=2)
    ax.set_yticks(range(len(chosen)), [fmt.name for fmt in chosen])
    ax.set(xlabel="value", ylim=(len(chosen) - 0.5, -1), title="Representable values")
    ax.legend(frameon=False, loc="upper right", fontsize="small", ncols=2)
    return ax


def gradient_range(
    grads: Tree, fmt: FormatLike = "float16", *, scale: SupportsFloat = 1, ax: "Axes | None" = None
) -> "Axes":
    """Sets the magnitudes of unscaled gradients, and of scaled ones, against a format's range.

    Zeros, NaN and infinity are left out.

    Examples:
        >>> ax = lp.plots.gradient_range({"w": jnp.logspace(-10, -2, 999)}, scale=2**16)
    """
    fmt, scale = get_format(fmt), float(scale)
    if not 0 < scale < np.inf:
        raise ValueError(f"scale must be positive and finite, not {scale}.")
    leaves = filter(is_float_array, jax.tree.leaves(grads))
    sizes = np.abs(np.concatenate([[], *(np.asarray(g, np.float64).ravel() for g in leaves)]))
    if not len(sizes := sizes[np.isfinite(sizes) & (sizes > 0)]):
        raise ValueError("grads holds no finite value other than zero.")
    ax, least = _axes(ax), fmt.least_positive
    left = min(sizes.min() * min(scale, 1), least / 64)
    right = max(sizes.max() * scale, fmt.max * 64)
    edges = 2.0 ** np.arange(np.floor(np.log2(left)), np.log2(max(right, sizes.max())) + 1, 0.5)
    for factor in dict.fromkeys([1, scale]):
        scaled = sizes * factor
        lost = ((scaled <= least / 2) | (scaled > fmt.max)).mean()
        label = f"{'unscaled' if factor == 1 else f'× {factor:g}'}: {lost:.1%} lost"
        shares = np.histogram(scaled, edges)[0] * 100 / len(sizes)
        ax.stairs(shares, edges, fill=True, alpha=0.7, label=label)
    _shade_outside(ax, fmt, edges[0], edges[-1])
    ax.set(ylabel="% of gradients", title=f"Gradients and the range of {fmt.name}")
    ax.set_ylim(0, ax.get_ylim()[1] * 1.35)
    ax.legend(ncols=2, loc="upper center", fontsize="small", framealpha=1)
    return ax


def _shade_outside(ax: "Axes", fmt: Format, left: float, right: float) -> None:
    least = fmt.least_positive
    ax.axvspan(left, least / 2, color="C3", alpha=0.12, lw=0, label="out of range")
    ax.axvspan(fmt.max, right, color="C3", alpha=0.12, lw=0)
    if fmt.smallest_normal > least:
        ax.axvspan(least / 2, fmt.smallest_normal, color="0.5", alpha=0.12, lw=0, label="subnormal")
    ax.set_xscale("log", base=2)
    ax.set(xlabel="magnitude", xlim=(left, right))


def layer_ranges(report: AuditReport, *, ax: "Axes | None" = None) -> "Axes":
    """Draws each layer's smallest to largest magnitude in an `audit`, against the format's range.

    Operations outside any layer go by their line. Zeros, NaN and infinity are left out.

    Examples:
        >>> report = lp.audit(jax.grad(lambda x: (x * x).sum()))(jnp.array([1e-5, 300.0]))
        >>> ax = lp.plots.layer_ranges(report)
    """
    if not isinstance(report, AuditReport):
        raise TypeError(f"report must come from audit, but is a {type(report).__name__}.")
    spans: dict[tuple[str, bool], tuple[float, float]] = {}
    for row in (row for row in report.operations if row["largest"]):
        key = row["scope"] or short_place(row["where"]), row["backward"]
        low, high = spans.get(key, (np.inf, 0))
        spans[key] = min(low, row["smallest"]), max(high, row["largest"])
    if not spans:
        raise ValueError("The report holds no finite value other than zero.")
    layers, fmt = list(dict.fromkeys(layer for layer, _ in spans)), report.format
    ax = _axes(ax, height=1.6 + 0.28 * len(layers))
    for backward, name in enumerate(("forward", "backward")):
        if own := {layer: span for (layer, side), span in spans.items() if side == backward}:
            places = [layers.index(layer) + 0.36 * backward - 0.18 for layer in own]
            lows, highs = np.array(list(own.values())).T
            ax.hlines(places, lows, highs, f"C{backward}", lw=4, capstyle="projecting", label=name)
    ends = [*np.ravel(list(spans.values())), fmt.least_positive, fmt.max]
    _shade_outside(ax, fmt, min(ends) / 16, max(ends) * 16)
    labels = list(map(printable, layers))
    ax.set_yticks(range(len(layers)), labels, fontsize="small", parse_math=False)
    ax.set(ylim=(len(layers) - 0.4, -1.6), title=f"Layers and the range of {fmt.name}")
    ax.legend(ncols=4, loc="upper center", fontsize="x-small", framealpha=1)
    return ax


def loss_scale_history(stats: Tree, *, ax: "Axes | None" = None) -> "Axes":
    """Draws the scale after each step, and marks the skipped steps.

    Args:
        stats: A list with `loss_scale_stats` of each step, or those stacked by `lax.scan`.
        ax: The Axes to draw on.

    Examples:
        >>> tx = lp.dynamic_loss_scale()
        >>> _, state = tx.update(jnp.inf, tx.init(0.0))
        >>> ax = lp.plots.loss_scale_history([lp.loss_scale_stats(state)])
    """
    steps = [stats] if hasattr(stats, "scale") else stats
    if not steps or not all(hasattr(step, "skipped") for step in steps):
        raise TypeError("stats must be one or more results of loss_scale_stats.")
    scales, skipped = np.hstack([s.scale for s in steps]), np.hstack([s.skipped for s in steps])
    ax, number = _axes(ax), np.arange(1, len(scales) + 1)
    ax.step(number, scales, where="post")
    ax.plot(number[skipped], scales[skipped], "x", color="C3", label=f"{skipped.sum()} skipped")
    ax.set_yscale("log", base=2)
    ax.set(xlabel="step", ylabel="loss scale", title="Loss scale")
    ax.legend(frameon=False)
    return ax


def error_against_bits(report: Report, *, ax: "Axes | None" = None) -> "Axes":
    """Places each scheme of a `compare` report by its bits and SQNR. Exact ones are left out.

    Examples:
        >>> w = jax.random.normal(jax.random.key(0), (16, 256))
        >>> ax = lp.plots.error_against_bits(lp.compare(w, ["mxfp4", "int8"]))
    """
    if not isinstance(report, Report):
        raise TypeError(f"report must come from compare, but is a {type(report).__name__}.")
    rows = [row for row in report.totals if np.isfinite(row["sqnr_db"])]
    rows.sort(key=lambda row: row["sqnr_db"])
    ax = _axes(ax)
    ax.scatter([row["bits_per_value"] for row in rows], [row["sqnr_db"] for row in rows], zorder=3)
    ax.margins(0.1)
    ax.set_xlim(right=ax.get_xlim()[1] + np.ptp(ax.get_xlim()) / 4)  # room for the labels
    width, height = np.ptp(ax.get_xlim()), np.ptp(ax.get_ylim())
    # Labels of close points are stacked, with a line to each.
    last_x = last_y = -np.inf
    for row in rows:
        x, y = row["bits_per_value"], row["sqnr_db"]
        near = [r["bits_per_value"] for r in rows if abs(r["bits_per_value"] - x) < width / 8]
        last_y = max(y, last_y + height / 15) if abs(max(near) - last_x) < width / 8 else y
        last_x = max(near)
        line = {"arrowstyle": "-", "color": "0.7", "relpos": (0, 0.5)}
        place = last_x + width / 20, last_y
        ax.annotate(row["scheme"], (x, y), place, va="center", arrowprops=line)
    ax.set(xlabel="bits a value", ylabel="SQNR in dB (higher is better)")
    ax.set_title("Error against size")
    ax.grid(alpha=0.25)
    return ax
