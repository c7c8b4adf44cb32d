"""`jaxlowp bench`, with training, whole models and qwix as well: all the work of `estimates.py`."""

import argparse

from jaxlowp.analysis import bench

import workloads


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the rows that match it")
    pattern, rows = parser.parse_args().pattern, []
    for row in bench.matching([*workloads.operations(), *workloads.models()], pattern):
        rows.append(bench.Comparison(*row[:4]))
        if row.qwix:
            rows.append(
                bench.Comparison("  the same in qwix", row.qwix, row.baseline_name, row.baseline)
            )
    timings = bench.time_calls(call for row in rows for call in (row.ours, row.baseline))
    print(bench.report(rows, timings, f"Weights of {workloads.SIZE} × {workloads.SIZE} bfloat16"))


if __name__ == "__main__":
    main()
