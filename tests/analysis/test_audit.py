"""`audit` against NumPy's own casts, and against programs with one fault in a known line."""

import inspect

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import jaxlowp as lp

import models
import oracle
from helpers import compilations, normal, random_floats

pytestmark = pytest.mark.filterwarnings("ignore:.*includes a pmap")


def is_at(row, fn, text):
    lines, start = inspect.getsourcelines(fn)
    (number,) = (start + i for i, line in enumerate(lines) if text in line)
    return row["where"] == f"{__file__}:{number}"


def shares(row):
    return [row[name] for name in ("overflow", "underflow", "subnormal")]


@pytest.mark.parametrize("name", ["float16", "float8_e4m3fn", "bfloat16"])
def test_shares_are_those_of_a_cast(name):
    x = np.r_[oracle.edges(oracle.values(name)), random_floats(5000)]
    x = x[np.isfinite(x) & (x > -(2.0**120))]
    (row,) = lp.audit(jnp.negative, name)(-x).operations
    low, info = oracle.rounded(x, name), jnp.finfo(oracle.dtype(name))
    subnormal = (low != 0) & (abs(low) < float(info.smallest_normal))
    want = [(~np.isfinite(low)).mean(), ((low == 0) & (x != 0)).mean(), subnormal.mean()]
    assert shares(row) == pytest.approx(want, abs=1e-9)
    assert (row["largest"], row["smallest"]) == (abs(x).max(), abs(x[x != 0]).min())


def square(x):
    return x * x


def ten_times(x):
    return x * 10.0, square(x)


WITH_RULE = jax.custom_jvp(ten_times)
WITH_RULE.defjvps(None)
LOOPS = {
    "scan": lambda x: lax.scan(lambda x, _: ten_times(x), x, length=4),
    "while": lambda x: lax.while_loop(lambda x: square(x)[0] < 5e5, lambda x: x * 10, x),
    "cond in a scan": lambda x: lax.scan(
        lambda x, i: lax.cond(i < 4, ten_times, lambda x: (x, x), x), x, jnp.arange(6)
    ),
    "remat and a rule": lambda x: lax.scan(jax.checkpoint(lambda x, _: WITH_RULE(x)), x, length=4),
    "pmap": lambda x: jax.pmap(square)(x[0] * np.float32([1, 10, 100, 1000])),
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.sampled(1)
def test_a_row_covers_all_turns(name, make_mesh):
    (row,) = (r for r in lp.audit(LOOPS[name])(np.ones(2, "f4")).rows if is_at(r, square, "x * x"))
    assert (row["smallest"], row["largest"], row["overflow"]) == (1, 1e6, 0.25)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("by_hand", [False, True])
def test_meshes(make_mesh, kind, by_hand):
    def fn(x):
        return lax.scan(lambda x, _: ten_times(x), x, length=2)[0]

    x = np.float32([1, 10, 100, 1000]).repeat(2)
    want = lp.audit(fn)(x).rows
    with jax.set_mesh(make_mesh(kind)):
        sharded = jax.shard_map(fn, in_specs=jax.P("d"), out_specs=jax.P("d")) if by_hand else fn
        assert lp.audit(sharded)(jax.device_put(x, jax.P("d"))).rows == want


def test_each_turn_of_a_loop_around_a_shard_map_counts_once(make_mesh):
    sharded = jax.shard_map(square, mesh=make_mesh(), in_specs=jax.P("d"), out_specs=jax.P("d"))
    report = lp.audit(lambda xs: lax.map(sharded, xs))(np.float32([[1000] * 4, [1] * 4]))
    assert [row["overflow"] for row in report.operations] == [0.5]


def test_both_parts_of_a_complex_number_count():
    (row,) = lp.audit(jnp.negative)(np.complex64([1 + 1e6j, 2 + 0.5j])).operations
    assert (row["smallest"], row["largest"], row["overflow"]) == (0.5, 1e6, 0.25)


def test_each_call_of_a_jitted_function_has_its_own_row():
    def fn(x):
        small = jax.nn.softplus(x)
        return small, jax.nn.softplus(x * 1e6)

    rows = [row for row in lp.audit(fn)(np.ones(2, "f4")).rows if row["overflow"]]
    assert rows
    assert all(is_at(row, fn, "1e6") for row in rows)


def test_narrowed_operands_count_and_the_overflow_is_the_origin():
    def fn(x):
        big = x * 1000
        return big @ big.T

    report = lp.audit(lp.autocast(fn, "float16"))(np.float32([[1, 100]]))
    row = report.first_nonfinite
    assert is_at(row, fn, "big @")
    assert (row["operation"], row["largest"], row["overflow"]) == ("convert_element_type", 1e5, 0.5)
    assert not any(r["overflow"] for r in report.rows if r["operation"] == "dot_general")


def test_in_float16_itself_only_the_operation_that_made_an_infinity_overflows():
    report = lp.audit(lambda x: x * x + 1)(np.float16([1, 300]))
    assert [row["overflow"] for row in report.operations] == [0.5, 0]


def harmless_then_real(x):
    guarded = jnp.where(x > 0, jnp.log(x), 0)
    return guarded + jnp.sqrt(x)  # origin


def both_sides_of_a_where(x):
    unused = jnp.log(x)
    used = jnp.arccos(3 * x)  # origin
    return jnp.where(x > 0, unused, used)


def sliced_away(x):
    unused = jnp.log(x)[x.size - 1 :]
    return jnp.sqrt(unused - 9)  # origin


def overflow_then_nan(x):
    big = jnp.exp(x * 200)  # origin
    return big / big.sum()


def late_in_a_loop(x):
    def turn(x, _):
        x = x * 1.5
        return jnp.sqrt(x) - 0.9, None  # origin

    return lax.scan(turn, abs(x), length=5)[0]


def all_masked(x):
    masked = jnp.where(x > 9, x, -jnp.inf)
    return masked - masked.max()  # origin


def masked_and_real(x):
    scores = jax.nn.softmax(x + np.float32([0, -np.inf]))
    return jnp.log(scores)  # origin


@pytest.mark.parametrize(
    "fn",
    [
        *(harmless_then_real, both_sides_of_a_where, sliced_away, overflow_then_nan),
        *(late_in_a_loop, all_masked, masked_and_real),
    ],
)
@pytest.mark.sampled(1)
def test_where_it_began(fn):
    report = lp.audit(fn)(np.float32([-1, 1]))
    assert is_at(report.first_nonfinite, fn, "# origin")
    assert report.first_nonfinite in report.rows
    assert "began in " + report.first_nonfinite["operation"] in str(report)


def test_masks_raise_no_alarm():
    def fn(x, bias):
        return jnp.where(x > 0, x, -jnp.inf) * 2, x + bias, jnp.where(x > 0, x, jnp.finfo("f4").min)

    report = lp.audit(fn)(np.float32([-1, 1]), np.float32([0, -np.inf]))
    assert report.first_nonfinite is None
    assert not any(row["overflow"] for row in report.rows)


def test_a_nan_in_an_argument():
    report = lp.audit(lambda p, x: p["w"] * x)({"w": np.float32([np.nan])}, np.ones(1, "f4"))
    assert report.first_nonfinite["where"] == "argument 0/w"


@pytest.mark.slow
def test_the_loss_scale_is_the_largest_that_fits():
    def loss(w):
        return jax.checkpoint(lambda w: jnp.sin(w * 1e4 + 1) * 1e-7)(w).sum()

    w = normal(99)
    report = lp.audit(jax.grad(loss))(w)
    top = abs(jax.grad(loss)(w)).max()
    assert top * report.loss_scale <= 65504 < 2 * top * report.loss_scale
    assert lp.audit(loss)(w).loss_scale is None


class Wide(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(3):
            x = jnp.tanh(nn.Dense(4)(x))
        return x


def linen():
    params = Wide().init(models.KEY, np.ones((2, 4), "f4"))
    params["params"]["Dense_1"]["kernel"] *= 1e7
    return Wide().apply, params, "Wide/Dense_{}"


def with_nnx():
    layers = [nnx.Linear(4, 4, rngs=nnx.Rngs(i)) for i in range(3)]
    layers[1].kernel[...] *= 1e7
    return models.call, nnx.Sequential(layers[0], jnp.tanh, layers[1], jnp.tanh, layers[2]), None


def equinox():
    model = eqx.nn.MLP(4, 4, 4, 2, jnp.tanh, key=models.KEY)
    model = eqx.tree_at(lambda m: m.layers[1].weight, model, replace_fn=lambda w: w * 1e7)
    return lambda model, x: jax.vmap(model)(x), model, None


@pytest.mark.parametrize(
    ("make", "scopes"),
    [
        (linen, [f"Wide/Dense_{i}" for i in range(3)]),
        (with_nnx, [f"layers/{i}" for i in (0, 2, 4)]),
        (equinox, [f"layers/{i}/eqx.nn.MLP/eqx.nn.Linear" for i in range(3)]),
    ],
)
@pytest.mark.sampled(1)
def test_rows_name_the_layer(make, scopes, standard_promotion):
    fn, params, _ = make()
    report = lp.audit(eqx.filter_grad(lambda p, x: fn(p, x).sum()))(params, normal(2, 4))
    products = [row for row in report.rows if row["operation"] == "dot_general"]
    assert [row["scope"] for row in products if not row["backward"]] == scopes
    assert [row["scope"] for row in products if row["backward"]] == [
        scopes[i] for i in (2, 2, 1, 1, 0)
    ]
    assert all(row["where"].startswith((__file__, models.__file__)) for row in products)
    assert scopes[1] in str(report).splitlines()[3]


@pytest.mark.slow
@pytest.mark.parametrize("make", [models.stacked_nnx, models.equinox])
def test_stock_models_give_no_warning(make, standard_promotion):
    fn, params, ids = make()
    gradient = eqx.filter_grad(lambda p: fn(p, ids).mean())
    report = lp.audit(gradient)(params)
    assert report.first_nonfinite is None
    assert report.loss_scale > 1
    assert not any(row["overflow"] for row in report.rows)
    got = eqx.filter_jit(lp.simulate(fn, "float16"))(params, ids)
    assert 1e-5 < abs(got - fn(params, ids)).max() / abs(got).max() < 5e-3


@pytest.mark.slow
def test_a_training_step_leaves_its_nnx_model_unchanged(standard_promotion):
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    optimizer, before = nnx.Optimizer(model, optax.sgd(1), wrt=nnx.Param), model.kernel[...]

    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda m: m(x).sum())(model))

    assert lp.audit(step)(model, optimizer, normal(2, 4)).loss_scale
    assert (model.kernel[...] == before).all()
    assert lp.audit(model)(normal(2, 4)).rows


@pytest.mark.slow
def test_a_model_as_the_function(standard_promotion):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs))
    rows = lp.audit(model)(normal(8, 4) * 999).rows
    assert {row["scope"] for row in rows if row["overflow"]} == {"layers/1"}
    lp.simulate(model, "bfloat16")(normal(8, 4))
    mean = model.layers[1].mean[...]
    assert mean.any()
    assert (mean == mean.astype(jnp.bfloat16)).all()


def test_it_compiles_once_and_prints_text_as_text():
    audited = lp.audit(jax.named_call(square, name="<b>\x1b"))
    audited(normal(3))
    with compilations() as seen:
        report = audited(normal(3) * np.nan)
    assert not seen
    assert "<b>" not in report._repr_html_()
    assert "<b>\\x1b" in str(report)


def test_the_plot_has_each_layers_range():
    def fn(x):
        with jax.named_scope("$first_$"):
            x = x * x
        with jax.named_scope("second"):
            return (x * 0.5).sum()

    ax = lp.plots.layer_ranges(lp.audit(jax.grad(fn))(np.float32([2, 300])))
    ax.figure.canvas.draw()
    assert [label.get_text() for label in ax.get_yticklabels()] == ["$first_$", "second"]
    forward, backward = ([line[:, 0].tolist() for line in c.get_segments()] for c in ax.collections)
    assert (forward, backward) == ([[4, 90000], [2, 45002]], [[0.5, 0.5], [1, 300]])


def test_it_says_what_it_cannot_do():
    with pytest.warns(UserWarning, match="cannot look into.*pure_callback"):
        lp.audit(lambda x: jax.pure_callback(np.sin, x, x))(np.eye(2, dtype="f4"))
    with pytest.warns(UserWarning, match="no operation on floats"):
        lp.audit(square)(np.arange(3))
    with pytest.raises(TypeError, match="Put them inside"):
        jax.jit(lp.audit(square))(normal(3))


def test_would_float32_do(x64):
    x = np.float64([1e30, 1e-30, 1, 2.0**64 * (1 - 2.0**-25)])
    row = lp.audit(lambda x: x * x, "float32")(x).rows[-1]
    assert (row["overflow"], row["underflow"], row["dtype"]) == (0.25, 0.25, "float64")
    assert (row["largest"], row["smallest"]) == pytest.approx((1e60, 1e-60), rel=1e-6)


def test_arguments_and_constants_have_rows():
    rows = lp.audit(lambda p: jnp.where(p > 1e-9, p / 101325, -1e30))(np.float32([5e4, 7e4])).rows
    found = [(row["operation"], row["overflow"], row["underflow"]) for row in rows]
    assert found[:4] == [
        ("argument", 0.5, 0),
        ("constant", 0, 1),
        ("constant", 1, 0),
        ("div", 0, 0),
    ]
    assert found[4:] == [("select_n", 0, 0)]


def test_an_overflow_beside_a_mask():
    fn = lp.audit(lambda x, allowed: jnp.where(allowed, x, -jnp.inf) * 4096)
    row = fn(np.float16([-20, 1, 2, 3]), np.array([True, True, True, False])).first_nonfinite
    assert (row["operation"], row["overflow"]) == ("mul", 0.25)


def test_a_branch_that_vmap_discards():
    def length(v):
        return jax.lax.cond(v.any(), lambda v: (v / jnp.linalg.norm(v)).sum(), jnp.sum, v)

    report = lp.audit(jax.vmap(jax.grad(length)))(np.float32([[0, 0], [3, 4]]))
    assert report.loss_scale >= 1024
    assert not any(row["overflow"] for row in report.rows)


def test_a_named_scope_does_not_hide_the_layer():
    def model(params, x):
        for w in params["layers"]:
            x = jax.named_scope("block")(lambda x, w=w: jnp.tanh(x @ w))(x)
        return x

    report = lp.audit(model)({"layers": [normal(8, 8), 1e6 * normal(8, 8)]}, normal(2, 8))
    assert [row["scope"] for row in report.rows if row["overflow"]] == ["layers/1/block"]
