import dataclasses
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlowp as lp
from jaxlowp._jax.lowering import has_kernel
from jaxlowp.analysis import bench
from jaxlowp.analysis.verify import cases, reference
from jaxlowp.backends import tpu
from jaxlowp.backends.kernels import trial
from jaxlowp.cli import main
from jaxlowp.formats.names import FORMATS
from jaxlowp.ops import choose

from helpers import normal


@pytest.mark.slow
@pytest.mark.usefixtures("standard_promotion")
def test_demo(tmp_path, capsys):
    text = tmp_path / "text"
    text.write_bytes(b"the quick brown fox \xff\r\n" * 100)
    assert main(["demo", "--text", str(text), "--steps", "40"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"Steps skipped: [1-9]\d? of 40\nFinal loss scale: \d+", out)
    rows = {
        name: (size, loss) for name, size, loss in re.findall(r"(\w+) +([\d,]+) +(\d\.\d+)", out)
    }
    assert (len(rows), rows["mxfp4"][0]) == (7, "147,712")
    assert all(float(loss) < 1 for _, loss in rows.values())


def test_errors_are_one_line(tmp_path, capsys):
    (tmp_path / "short").write_text("abc")
    for words, cause in [
        (["demo", "--text", str(tmp_path / "short")], "at least 1000"),
        (["demo", "--text", str(tmp_path / "missing")], "missing"),
        (["show", "0,1"], "not a number"),
        (["verify", "e4m4"], "Did you mean"),
        (["bench", "mxfp5"], "matches no operation"),
        (["bench", "("], "not a regular expression"),
        (["bench", "--size", "0"], "at least 2"),
    ]:
        assert main(words) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line


def test_show(capsys):
    assert main(["show", "-1e-1", "e4m3", "--rounding", "down"]) == 0
    row = capsys.readouterr().out.splitlines()[-1]
    assert row.split() == ["float8_e4m3fn", "0x9D", "1", "0011", "101", "-0.1015625", "-0.00156"]


def test_formats_as_a_module():
    command = [sys.executable, "-m", "jaxlowp", "formats"]
    out = subprocess.run(command, capture_output=True, check=True).stdout.decode()
    assert re.search(r"float4_e2m1fn +e2m1 +4 +-6 +6 +0.5 +1 +0.5", out)


@pytest.mark.slow
def test_verify_passes(capsys):
    assert main(["verify", "e2m1", "e8m0", "float8_e5m3fnu", "nf4", "tf32"]) == 0
    assert re.search(r"mxfp4 +ok", capsys.readouterr().out)


@pytest.mark.parametrize("exhaustive", [False, True])
def test_verify_catches_one_wrong_bit(monkeypatch, capsys, exhaustive):
    # Only a sweep meets the second value.
    victim = 1.0001220703125 if exhaustive else 1.0

    def faulty(x, fmt, **options):
        return lp.encode(x, fmt, **options) ^ (x == victim).astype(jnp.uint8)

    monkeypatch.setattr(cases, "encode", faulty)
    monkeypatch.setattr(cases, "ALL_PATTERNS", [0x3F800000])
    assert main(["verify", "int2"] + ["--exhaustive"] * exhaustive) == 1
    assert f"encode of [{victim}]: 0.0, not 1.0" in capsys.readouterr().out


@pytest.mark.slow
def test_verify_catches_a_product_that_drops_a_term(monkeypatch, capsys):
    def faulty(x, *args):
        return lp.dot_general(x.at[:, -1].set(0) if isinstance(x, jax.Array) else x, *args)

    monkeypatch.setattr(cases, "dot_general", faulty)
    assert main(["verify", "int4"]) == 1
    assert "product (bfloat16, axis 0) of [0, " in capsys.readouterr().out


@pytest.mark.parametrize("fault", ["nearest", "far"])
def test_verify_catches_stochastic_rounding_that_is_not(fault):
    x, scheme = normal(64, 128), lp.get_scheme("int4")
    got = reference.round_trip(x, scheme) * (1 if fault == "nearest" else 2)
    with np.errstate(all="ignore"):
        neighbours, shares = (c[2] != c[3] for c in cases._stochastic_cases("", x, got, scheme))
    assert (neighbours.any(), shares.any()) == (fault == "far", True)


def test_verify_reports_a_kernel_that_failed_its_trial(monkeypatch, capsys):
    failure = trial.Failure("product kernel", lp.Scheme("int2", 32), "out of VMEM")
    monkeypatch.setattr(trial, "_failures", {"kind": failure})
    assert main(["verify", "int2"]) == 1
    assert re.search("product kernel +failed its trial: out of VMEM", capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the device may have kernels")
def test_bench_times_a_kernel_beside_xla_and_the_baseline(monkeypatch, capsys):
    def as_on_a_tpu(_, *settings):
        return dataclasses.replace(backend_for("tpu", *settings), interpret=True, device=None)

    backend_for = choose.backend_for
    monkeypatch.setattr(choose, "backend_for", as_on_a_tpu)
    monkeypatch.setattr(tpu, "KINDS", "cpu")
    timed, lowered = [], bench._lowered

    def spy(*args):
        make, *programs = lowered(*args)
        timed.extend(map(has_kernel, programs))
        return make, *programs

    monkeypatch.setattr(bench, "_lowered", spy)
    assert main(["bench", "dequantize mxfp4, axis -2", "--size", "256"]) == 0
    jax.clear_caches()
    out = capsys.readouterr().out
    assert f"jaxlowp {lp.__version__}, jax {jax.__version__}" in out
    assert re.search(r"axis -2 +kernel +widening( +[\d,]+){3} +[\d.]+×", out)
    assert timed == [False, True, False]


@pytest.fixture
def new_format(monkeypatch):
    def add(*widths, **options):
        monkeypatch.setitem(FORMATS, "new", lp.FloatFormat(*widths, name="new", **options))
        return "new"

    return add


@pytest.mark.parametrize(
    "options",
    [
        {"nan": "negative_zero"},
        {"nan": None, "signed": False},
        {"nan": "ieee", "signed": False},
        {"nan": "all_ones", "infinity": False, "zero": False},
    ],
    ids=str,
)
@pytest.mark.sampled(1)
def test_verify_takes_up_a_new_format_that_ml_dtypes_lacks(new_format, options):
    result = lp.verify(new_format(3, 2, bias=5, **options))
    assert result, result


def test_verify_catches_a_wrong_limit(monkeypatch, new_format):
    right = lp.FloatFormat.max_code.fget
    monkeypatch.setattr(lp.FloatFormat, "max_code", property(lambda fmt: right(fmt) - 1))
    # No other test has this bias, so nothing that was compiled for it is used again.
    assert not lp.verify(new_format(3, 2, bias=41, signed=False, infinity=False, nan="all_ones"))
