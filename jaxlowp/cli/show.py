"""Show a number's code, bit fields, value and error in each format."""

import argparse

from jaxlowp._display import Table
from jaxlowp.codec.arrays import decode
from jaxlowp.codec.rounding import DETERMINISTIC
from jaxlowp.formats.names import FORMATS, get_format
from jaxlowp.ops.convert import encode


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("number", help="such as 0.1, -1e-3, 0x1.8p3, inf or nan; read as a double")
    parser.add_argument("formats", nargs="*", metavar="format", help="default: all")
    parser.add_argument("--rounding", default=DETERMINISTIC[0], choices=DETERMINISTIC)
    parser.add_argument("--saturate", action="store_true", help="overflow gives the largest value")


def _number(text: str) -> float:
    try:
        return float.fromhex(text) if "0x" in text.lower() else float(text)
    except (ValueError, OverflowError):
        raise ValueError(f"{text.strip()!r} is not a number, such as 0.1 or -1e-3.") from None


def is_negative_number(word: str) -> bool:
    try:
        _number(word)
    except ValueError:
        return False
    return word.startswith("-")


def run(args: argparse.Namespace) -> None:
    x, rows = _number(args.number), []
    for fmt in map(get_format, args.formats or FORMATS):
        code = encode(x, fmt, rounding=args.rounding, saturate=args.saturate)
        value = decode(code, fmt).item()
        error = 0 if value == x else value - x
        digits = f"0x{int(code):0{-(-fmt.bits // 4)}X}"
        rows.append([fmt.name, digits, fmt.bit_fields(int(code)), repr(value), f"{error:+.3g}"])
    print(Table(f"{x!r}, {args.rounding}", ["format", "code", "fields", "value", "error"], rows, 3))
