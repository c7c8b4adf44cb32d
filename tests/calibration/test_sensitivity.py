import functools

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxlowp as lp

import models
from helpers import compilations, normal, round_trip, sqnr

X = normal(16, 32, seed=99)


def relative_error(fn, params, changed, batches):
    exact, got = (np.concatenate([fn(p, x) for x in batches]) for p in (params, params | changed))
    return np.linalg.norm(got.astype("f8") - exact) / np.linalg.norm(exact.astype("f8"))


@pytest.mark.parametrize("size", [1, 1e30])
def test_errors_are_those_of_running_the_function(size):
    def fn(p, x):
        return size * (x @ p["a"] + 9 * x @ p["<b>"].T + x @ p["kept"] + (x @ p["ramp"] ** 2) / 9)

    params = {name: normal(32, 32, seed=i) for i, name in enumerate(["a", "<b>", "kept", "ramp"])}
    batches, rules = [X, 3 * X[::-1]], {"kept": None, "": "mxfp4"}
    report = lp.sensitivity(fn, params, iter(batches), rules)
    rounded = {n: round_trip(params[n], "mxfp4", axis=axis) for n, axis in [("<b>", 1), ("a", 0)]}
    assert [(row["path"], row["axis"]) for row in report.rows] == [("<b>", -1), ("a", -2)]
    want = [relative_error(fn, params, {name: w}, batches) for name, w in rounded.items()]
    assert [row["error"] for row in report.rows] == pytest.approx(want, rel=1e-4)
    assert report.error == pytest.approx(relative_error(fn, params, rounded, batches), rel=1e-4)
    assert "Left out (stopped by integer_pow" in str(report)
    assert "&lt;b&gt;" in report._repr_html_()


@pytest.mark.slow
def test_many_leaves_are_estimated_and_those_that_gradients_miss_are_measured():
    def fn(p, x):
        choice = (x @ p["router"]).argmax(-1)  # which passes no gradient
        return sum(1.3**i * x @ p[str(i)] for i in range(30)) + 9000 * p["table"][choice]

    names = [*map(str, range(30)), "router", "table"]
    params, batches = {n: normal(32, 32, seed=i) for i, n in enumerate(names)}, [X, -(X[::-1] ** 2)]
    with compilations() as seen:
        report = lp.sensitivity(fn, params, batches, "mxfp4")
    assert len(seen) < 20
    assert report.rows[0]["path"] == "router"
    assert {row["path"] for row in report.rows if row["measured"]} == set(names[18:])
    for row in report.rows:
        changed = {row["path"]: round_trip(params[row["path"]], "mxfp4", axis=row["axis"])}
        want = relative_error(fn, params, changed, batches)
        assert row["error"] == pytest.approx(want, rel=1e-3 if row["measured"] else 0.2)
    assert str(report).endswith("22 more are in rows.")


@pytest.mark.slow
@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("name", ["nnx", "equinox"])
def test_stock_models(name):
    fn, params, ids = models.MODELS[name]()
    report, exact = lp.sensitivity(fn, params, [ids], "int8"), eqx.filter_jit(fn)(params, ids)
    got = eqx.filter_jit(lp.quantized(fn))(lp.quantize_model(fn, params, ids, "int8"), ids)
    assert report.error == pytest.approx(10 ** (-sqnr(exact, got) / 20), rel=0.01)
    (table,) = (row for row in report.rows if "embed" in row["path"])
    assert set(table["uses"]) == {"lookup", "product"}


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.slow
def test_dropout_draws_alike_in_each_run_and_keeps_its_state():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), nnx.Linear(32, 32, rngs=rngs))
    assert lp.sensitivity(models.call, model, [X], "mxfp4").error < 0.2
    assert model.layers[0].rngs.count[...] == 0


def test_a_nan_from_quantizing_is_an_infinite_error():
    w = np.full((32, 32), 1e-3, "f4")
    w[0] = 6  # beside which the others become zero

    def fn(p, x):
        return jnp.log(abs(x[:, 1:]) @ p["w"][1:]) + x @ p["v"]

    report = lp.sensitivity(fn, {"v": normal(32, 32), "w": w}, [X], "mxfp4")
    assert (report.error, report.rows[0]["path"], report.rows[0]["error"]) == (np.inf, "w", np.inf)


@pytest.mark.parametrize(
    ("fn", "batches", "message"),
    [
        (lambda w, x: x @ w, [], "batches is empty"),
        (lambda w, x: x["x"] @ w, {"x": X}, r"Pass \[batch\]"),
        (lambda w, x: x, [X], "No float leaf"),
        (lambda w, x: (x @ w).argmax(), [X], "must return floats"),
        (lambda w, x: x @ w, [X, X * np.nan], "batch 1 holds NaN or infinity"),
        (lambda w, x: x @ w, [0 * X], "all zero"),
    ],
)
def test_refusals(fn, batches, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lp.sensitivity(fn, normal(32, 32), batches, "mxfp4")


@pytest.mark.parametrize(
    "call", [lp.sensitivity, lp.quantize_calibrated, functools.partial(lp.choose_schemes, bits=9)]
)
def test_one_dict_is_no_list_of_batches(call):
    with pytest.raises(TypeError, match=r"Pass \[batch\]"):
        call(lambda w, batch: batch["x"] @ w, normal(32, 32), {"x": X}, ["int8"])
