"""What the commands that read a checkpoint share."""

import argparse
import json
import math

from jaxlowp._types import Json
from jaxlowp.checkpoint.hub import locate
from jaxlowp.checkpoint.pretrained import Checkpoint, open_model


def add_model(parser: argparse.ArgumentParser, skips: bool) -> None:
    parser.add_argument(
        "model", help="a safetensors or GGUF file, a folder, a Hub repo id, or owner/name/file.gguf"
    )
    parser.add_argument("--revision", help="the repo's branch, tag or commit")
    parser.add_argument("--subfolder", help="where in the folder or repo the model is")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    if skips:
        parser.add_argument(
            "--skip",
            nargs="+",
            action="extend",
            default=[],
            metavar="REGEX",
            help="leave out these tensors, as well as embeddings, norms, routers and the head",
        )


def open_argument(args: argparse.Namespace, with_companions: bool = False) -> Checkpoint:
    return open_model(locate(args.model, args.revision, args.subfolder, with_companions))


def print_json(data: Json) -> None:
    """Prints JSON, with null for the NaN and infinity that JSON lacks."""

    def clean(value: Json) -> Json:
        if isinstance(value, dict):
            return {key: clean(item) for key, item in value.items()}
        if isinstance(value, list):
            return [clean(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(clean(data), indent=2))
