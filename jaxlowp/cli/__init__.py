"""The command line. Each command is a module with `add_arguments` and `run`."""

import argparse
import contextlib
import importlib
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import NoReturn

import jaxlowp
from jaxlowp._display import printable
from jaxlowp.cli.show import is_negative_number

_COMMANDS = "demo formats show verify bench quantize evaluate generate inspect compare"
_SIGPIPE = 13  # which Windows does not name


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # it may quote an argument


def _say(message: object) -> None:
    print(f"jaxlowp: {printable(message)}", file=sys.stderr)


@contextlib.contextmanager
def _exiting_on_termination() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP unwind the stack as Ctrl-C does, so that writers clean up."""
    with contextlib.ExitStack() as stack:
        for number in (s for s in signal.Signals if s.name in ("SIGTERM", "SIGHUP")):
            is_fatal = signal.getsignal(number) == signal.SIG_DFL  # `nohup` ignores one
            if is_fatal and threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, number, signal.SIG_DFL)
                signal.signal(number, lambda received, _: sys.exit(128 + received))
        yield


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="jaxlowp", description=jaxlowp.__doc__)
    parser.add_argument("--version", action="version", version=jaxlowp.__version__)
    commands = parser.add_subparsers(required=True, metavar="command")
    for name in _COMMANDS.split():
        module = importlib.import_module(f"jaxlowp.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    # argparse takes -1e-3 and -inf for options, unless they start with a space.
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["show"]:
        words = [f" {word}" if is_negative_number(word) else word for word in words]
    args = parser.parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # for consoles without Unicode
    try:
        with _exiting_on_termination(), warnings.catch_warnings():
            if not sys.warnoptions:  # warnings are part of a command's output
                warnings.simplefilter("default", jaxlowp.JaxlowpWarning)
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            status = args.run(args) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exit would flush again
        return 128 + _SIGPIPE
    except (ValueError, TypeError, OSError, ImportError) as error:
        _say(error)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
