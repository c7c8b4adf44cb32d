"""Continue a prompt with a language model, from its packed weights."""

import argparse
import itertools
import math
import re
import sys
import time

import numpy as np

from jaxlowp._checks import check_integer
from jaxlowp._display import printable
from jaxlowp._warnings import warn
from jaxlowp.cli._options import add_model, open_argument, print_json
from jaxlowp.llm.generation import continuation
from jaxlowp.llm.loading import language_model
from jaxlowp.llm.text import Tokenizer

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey these


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, skips=False)
    parser.add_argument("prompt", help="a text to continue, or with --chat a message to answer")
    parser.add_argument("--chat", action="store_true", help="apply the model's chat template")
    parser.add_argument("--tokens", type=int, default=128, help="at most; default: %(default)s")
    parser.add_argument("--temperature", type=float, default=0, help="default: 0, the likeliest")
    parser.add_argument("--seed", type=int, default=0)


def run(args: argparse.Namespace) -> None:
    if not 0 <= args.temperature < math.inf:
        raise ValueError(f"--temperature must be 0 or more, not {args.temperature}.")
    count = check_integer("--tokens", args.tokens, 1)
    seed = check_integer("--seed", args.seed, 0, 2**31 - 1)
    model = language_model(open_argument(args, with_companions=True), resident=True)
    tokenizer = Tokenizer(model)
    prompt = tokenizer.encode_chat(args.prompt) if args.chat else tokenizer.encode(args.prompt)
    stops, context = tokenizer.stops(), model.config.context
    if not 0 < len(prompt) < context:
        raise ValueError(f"The prompt has {len(prompt)} tokens, and needs 1 to {context - 1}.")
    count = min(count, context - len(prompt))
    steps = continuation(model, np.array([prompt], np.int32), count, args.temperature, seed)
    ids = itertools.takewhile(lambda token: token not in stops, (int(step[0]) for step in steps))
    pieces, times = [], []
    for piece in tokenizer.pieces(prompt, ids):
        pieces.append(piece)
        times.append(time.perf_counter())
        if not args.json:
            print(_CONTROL.sub(lambda found: printable(found[0]), piece), end="", flush=True)
    ended_at_once = len(pieces) < count and not "".join(pieces).strip()
    if ended_at_once and not args.chat and tokenizer.chat_template():
        warn("The model ended at once. To ask it something, pass --chat.")
    # The first two tokens wait for the prompt and the compiler.
    rate = (len(times) - 2) / (times[-1] - times[1]) if len(times) > 2 else math.nan
    if args.json:
        return print_json({"text": "".join(pieces), "tokens": len(times), "tokens_a_second": rate})
    print(flush=True)
    speed = f", {rate:.1f} a second" if len(times) > 2 else ""
    print(f"{len(times)} tokens{speed}", file=sys.stderr)
