"""Renders a chat template as transformers does. It reads JSON, and prints JSON.

Jinja's sandbox keeps a template from Python's objects, but limits neither its time nor its memory.
So `chat.py` runs this file as a process of its own, which imports nothing of the package.
"""

import datetime
import functools
import json
import sys
from typing import ClassVar, NoReturn

import jinja2.ext
import jinja2.parser
import jinja2.sandbox


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags: ClassVar = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _render(template: str, variables: dict) -> str:
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    # Jinja's own filter escapes HTML.
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return sandbox.from_string(template).render(variables)


def _main(template: str, variables: dict, most_bytes: int, most_characters: int) -> dict:
    if sys.platform == "linux":  # other systems do not enforce this limit
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, most_bytes))
    try:
        text = _render(template, variables)
    except MemoryError:
        return {"error": f"it needs more memory than the limit of {most_bytes:,} bytes"}
    except Exception as error:  # a template can raise whatever Python does
        return {"error": f"{error!s:.500}"}
    if len(text) > most_characters:
        return {"error": f"it wrote more than the limit of {most_characters:,} characters"}
    return {"text": text}


if __name__ == "__main__":
    print(json.dumps(_main(**json.load(sys.stdin))))
