import json

import matplotlib.figure
import numpy as np
import optax
import pytest

import jaxlowp as lp

from helpers import normal, round_trip, sqnr

matplotlib.use("Agg")


@pytest.mark.slow
def test_figures_equal_numpys():
    params = {
        "kernel": normal(64, 8) * 1e30,
        "b": normal(8),
        "w": normal(8, 64),
        "skipped": normal(2, 2),
    }
    report = lp.compare(params, ["mxfp4", "int8"], skip="skipped")
    assert [(r["name"], r["scheme"]) for r in report.leaves] == [
        (name, scheme) for name in ("kernel", "w") for scheme in ("mxfp4", "int8")
    ]
    x, row = params["kernel"], report.leaves[0]
    q = lp.quantize(x, "mxfp4", axis=0)
    y, tops = np.asarray(q), np.repeat(6 * 2.0 ** (np.asarray(q.scales, int) - 127), 32, 0)
    assert row["sqnr_db"] == pytest.approx(sqnr(x, y), abs=1e-4)
    assert (row["bits_per_value"], row["max_error"]) == (4.25, np.abs(x - y).max())
    assert (row["flushed"], row["clipped"]) == ((y == 0).mean(), (np.abs(x) > tops).mean())
    assert row["clipped"] > 0 == report.totals[1]["clipped"]
    both = np.c_[x.T, params["w"]]
    assert report.totals[1]["sqnr_db"] == pytest.approx(
        sqnr(both, round_trip(both.reshape(16, 64), "int8").reshape(8, 128)), abs=1e-4
    )
    assert json.loads(json.dumps(report.totals))[0]["values"] == 1024


def test_buffers_are_listed_and_not_scored():
    lower, angles = np.tri(32), np.outer(np.arange(32), 0.5 ** np.arange(16))
    masks = {
        "h.0.attn.bias": np.ones((1, 1, 32, 32)),
        "causal_mask": np.ones((32, 32)),
        "lower": lower[None],
        "upper": 1 - lower,
        "additive": np.where(lower, 0, -np.inf),
        "window": lower - np.tri(32, k=-4),
    }
    tables = {"rotary.cos_cached": normal(32, 32), "pe": np.sin(angles)[:, None]}
    tables["rope"] = np.stack([np.cos(angles), np.sin(angles)], -1)
    reasons = dict.fromkeys(masks, "a mask") | dict.fromkeys(tables, "a rotary or sinusoidal table")
    reasons |= {"ids": "position ids", "batch_stats/n/mean": "running state"}
    others = {"ids": np.arange(32)[None], "batch_stats/n/mean": normal(2, 32)}
    weights = {"mask_head.weight": normal(32, 32), "eye": np.eye(32), "ones": np.ones((32, 32))}
    weights |= {"binary": normal(32, 32) > 0, "triangle": lower * normal(32, 32)}
    params = {name: x.astype("f4") for name, x in (masks | tables | others | weights).items()}
    report = lp.compare(params | {"b": normal(3), "own": normal(2, 2)}, "int8", skip="^own")
    assert {row["name"] for row in report.leaves} == set(weights)
    assert report.totals[0]["values"] == len(weights) * 32 * 32
    reasons |= {"b": "not a float matrix", "own": "skipped"}
    assert {row["name"]: row["reason"] for row in report.left_out} == reasons
    assert "Left out (a mask): additive, causal_mask, h.0.attn.bias and 3 more" in str(report)
    assert "Left out (skipped): own" in report._repr_html_()
    assert lp.compare(params["lower"], "int8").totals[0]["values"] == 32 * 32


def test_names_are_shown_as_text():
    report = lp.compare({"<b>[red]x\x1b[2J": np.zeros((2, 2), "f4")}, "int8")
    assert "<b>[red]x\\x1b[2J" in str(report)
    assert "&lt;b&gt;[red]x" in report._repr_html_()
    assert report.totals[0]["sqnr_db"] == np.inf


def test_nan_shows_and_nothing_to_compare_is_an_error():
    assert np.isnan(lp.compare(np.float32([[1, 2], [np.nan, 1]]), "int8").totals[0]["max_error"])
    with pytest.raises(ValueError, match="no float array"):
        lp.compare({"b": normal(3)})


@pytest.fixture
def ax():
    return matplotlib.figure.Figure().subplots()


def test_format_values_plot(ax):
    assert lp.plots.format_values("e2m1", ax=ax) is ax
    marks = [line[0, 0] for part in ax.collections for line in part.get_segments()]
    assert sorted(marks) == [0.5, 1, 1.5, 2, 3, 4, 6]


def test_gradient_range_plot(ax):
    lp.plots.gradient_range([np.float32([1e-9, 1e-3, 0, np.inf])], scale=1024, ax=ax)
    assert ax.get_legend_handles_labels()[1][:2] == ["unscaled: 50.0% lost", "× 1024: 0.0% lost"]


def test_loss_scale_history_plot(ax):
    tx, stats = lp.dynamic_loss_scale(optax.sgd(1.0), init_scale=8), []
    state = tx.init(0.0)
    for grad in (1.0, np.inf, 1.0):
        _, state = tx.update(grad, state)
        stats.append(lp.loss_scale_stats(state))
    scale, skips = lp.plots.loss_scale_history(stats, ax=ax).lines
    assert (scale.get_ydata().tolist(), skips.get_xdata().tolist()) == ([8, 4, 4], [2])


def test_error_against_bits_plot():
    ax = lp.plots.error_against_bits(lp.compare(normal(8, 64), ["int8", "mxfp4"]))
    assert [(text.get_text(), text.xy[0]) for text in ax.texts] == [("mxfp4", 4.25), ("int8", 8.5)]


def test_a_negative_scale_clips_only_what_is_out_of_range():
    """The scale is -1, so the range is from -7 to 8."""
    w = np.float32([[8, -7.5, 3, -3] * 8])
    assert lp.compare({"w": w}, ["q4_0"]).totals[0]["clipped"] == 0.25


def test_each_scheme_has_its_own_axis():
    report = lp.compare({"query": {"kernel": normal(256, 4, 32)}}, ["fp8_block", "mxfp4"])
    assert report.totals[1]["bits_per_value"] == 4.25
