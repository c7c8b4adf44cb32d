"""Score a language model on a text: perplexity, and its distance from another model."""

import argparse
import math
import pathlib

from jaxlowp._checks import check_integer
from jaxlowp._display import Table, progress_bar
from jaxlowp.checkpoint.hub import locate
from jaxlowp.checkpoint.pretrained import open_model
from jaxlowp.cli._options import add_model, open_argument, print_json
from jaxlowp.llm.loading import language_model
from jaxlowp.llm.scoring import score
from jaxlowp.llm.text import WINDOW, Tokenizer

_ROWS = {
    "perplexity": ("perplexity", ".2f"),
    "against_perplexity": ("the other's perplexity", ".2f"),
    "kl": ("KL from the other, in nats a token", ".4f"),
    "top1_agreement": ("top-1 agreement", ".1%"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, skips=False)
    parser.add_argument("--text", required=True, type=pathlib.Path, metavar="FILE", help="in UTF-8")
    parser.add_argument("--against", metavar="MODEL", help="usually the float model")
    parser.add_argument("--length", type=int, help=f"tokens in a window; default: {WINDOW}")
    parser.add_argument(
        "--windows", type=int, default=32, help="the most to score; default: %(default)s"
    )


def run(args: argparse.Namespace) -> None:
    most = check_integer("--windows", args.windows, 1, 1 << 20)
    model = language_model(open_argument(args, with_companions=True))
    tokenizer, context, other = Tokenizer(model), model.config.context, None
    length = min(WINDOW, context) if args.length is None else args.length
    windows = tokenizer.windows(args.text, check_integer("--length", length, 2, context), 1, most)
    if args.against is not None:
        other = language_model(open_model(locate(args.against, with_companions=True)))
        tokenizer.check_shared(other, windows.ravel().tolist())
    with progress_bar("Scoring", len(windows)) as advance:
        figures = score(model, windows, other, advance)
    for key, scored in (("perplexity", model), ("against_perplexity", other)):
        if scored and math.isnan(figures[key]):
            raise ValueError(f"{scored.path} gives logits that are NaN or infinite.")
    if args.json:
        return print_json(figures)
    rows = [[label, format(figures[n], spec)] for n, (label, spec) in _ROWS.items() if n in figures]
    title = f"The first {len(windows)} × {length} tokens of {args.text}"
    print(Table(title, ["", args.model], rows))
