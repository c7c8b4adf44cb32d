"""Puts a user's message into a model's chat template."""

import json
import pathlib
import subprocess
import sys
from collections.abc import Mapping

from jaxlowp._checks import import_extra
from jaxlowp._types import Json
from jaxlowp._warnings import warn
from jaxlowp.checkpoint.documents import expect

_SECONDS, _BYTES, _CHARACTERS = 5, 500_000_000, 1_000_000  # the most that a template may use


def default_template(entry: Json) -> str:
    """Picks the default from a `chat_template`, which is one text or several by name."""
    if isinstance(entry, list):
        parts = [expect(part, dict, "A chat template") for part in entry]
        entry = {str(part.get("name")): part.get("template") for part in parts}
    if isinstance(entry, dict):
        if "default" not in entry:
            raise ValueError(f"None of the chat templates {list(entry)!r:.200} is the default.")
        entry = entry["default"]
    return expect(entry, str, "chat_template")


def chat_prompt(template: str, message: str, special_tokens: Mapping[str, str]) -> str:
    """The text of a conversation of one message, up to where the answer starts."""
    import_extra("jinja2", "text")
    variables = {"messages": [{"role": "user", "content": message}], "add_generation_prompt": True}
    request = {
        "template": template,
        "variables": {**special_tokens, **variables, "tools": None, "documents": None},
        "most_bytes": _BYTES,
        "most_characters": _CHARACTERS + len(message),
    }
    # -P keeps the script's neighbours from hiding modules of the same name.
    command = [sys.executable, "-P", str(pathlib.Path(__file__).with_name("_render.py"))]
    try:
        done = subprocess.run(
            command, input=json.dumps(request).encode(), capture_output=True, timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"The chat template ran past the limit of {_SECONDS} seconds.") from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ValueError(f"The chat template ended its process, status {done.returncode}. {cause}")
    if "error" in (result := json.loads(done.stdout.splitlines()[-1])):
        raise ValueError(f"The chat template failed: {result['error']}")
    if message.strip() not in result["text"]:
        warn("The chat template changed the prompt, or left it out.")
    return result["text"]
