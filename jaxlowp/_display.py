"""Tables and progress bars. Rich is imported on use, and reads no text here as markup."""

import contextlib
import dataclasses
import html
import importlib.util
import io
from collections.abc import Callable, Iterable, Iterator, Sequence


def printable(text: object) -> str:
    """Spells out control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def grouped(title: str, reasons: Iterable[tuple[str, str]], most: int = 3) -> list[str]:
    """A line for each reason, with the first few of the names that are paired with it."""
    groups: dict[str, list[str]] = {}
    for name, reason in reasons:
        groups.setdefault(reason, []).append(name)
    return [
        f"{title} ({reason}): {', '.join(names[:most])}"
        + (f" and {len(names) - most} more" if len(names) > most else "")
        for reason, names in groups.items()
    ]


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows of text for a terminal or a notebook. The first `labels` columns align left."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    labels: int = 1
    notes: Sequence[str] = ()  # lines below the table

    def __str__(self) -> str:
        import rich.box
        import rich.console
        import rich.table
        import rich.text

        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for i, name in enumerate(self.columns):
            heading = rich.text.Text(printable(name))
            table.add_column(heading, justify="left" if i < self.labels else "right")
        for row in self.rows:
            table.add_row(*(rich.text.Text(printable(cell)) for cell in row))
        out = io.StringIO()
        # Wide enough that no name is cut short.
        rich.console.Console(file=out, width=10_000, color_system=None, force_jupyter=False).print(
            table
        )
        lines = [printable(self.title), *out.getvalue().splitlines(), *map(printable, self.notes)]
        return "\n".join(line.rstrip() for line in lines)

    def _repr_html_(self) -> str:
        def escaped(text: object) -> str:
            return html.escape(printable(text))

        def line(tag: str, cells: Sequence[object]) -> str:
            sides = ["left" if i < self.labels else "right" for i in range(len(cells))]
            pairs = zip(sides, map(escaped, cells), strict=True)
            row = "".join(f'<{tag} style="text-align:{s}">{text}</{tag}>' for s, text in pairs)
            return f"<tr>{row}</tr>"

        body = line("th", self.columns) + "".join(line("td", row) for row in self.rows)
        notes = "".join(f"<div>{escaped(note)}</div>" for note in self.notes)
        return f"<table><caption>{escaped(self.title)}</caption>{body}</table>{notes}"


class Tabular:
    """For results that show as their `table()`."""

    def table(self) -> Table:
        """The result as rows of text."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return str(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()


@contextlib.contextmanager
def progress_bar(title: str, total: float, show: bool = True) -> Iterator[Callable[..., None]]:
    """Yields `advance(amount=1)`. The bar goes to stderr, and only on a terminal or notebook."""
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    # In a notebook without ipywidgets, rich would warn of that each time it draws.
    draws = importlib.util.find_spec("ipywidgets") if console.is_jupyter else console.is_terminal
    hidden = not (show and draws)
    with rich.progress.Progress(console=console, transient=True, disable=hidden) as bar:
        task = bar.add_task(title, total=total)
        yield lambda amount=1: bar.advance(task, amount)
