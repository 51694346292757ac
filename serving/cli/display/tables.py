"""Lay out a table for any width. Columns that do not fit go below, so that no cell is squeezed."""

import sys
from collections.abc import Sequence
from itertools import zip_longest
from typing import TextIO

from rich.cells import cell_len, set_cell_size

from serving.cli.display.terminal import printable, width_of, wrapped

Rows = Sequence[Sequence[str]]  # The first is the heading.

GAP = 2


def natural_width(rows: Rows) -> int:
    return sum(max(map(cell_len, column)) + GAP for column in zip(*rows, strict=True)) - GAP


def draws_blocks(file: TextIO) -> bool:
    return (file.encoding or "utf").lower().startswith("utf")


def show_table(rows: Rows, keys: int = 1, file: TextIO | None = None) -> None:
    file = file or sys.stdout
    lines = laid_out(rows, width_of(file), keys, "─" if draws_blocks(file) else "-")
    print(*lines, sep="\n", file=file, flush=True)


def laid_out(rows: Rows, width: int, keys: int = 1, rule: str = "-") -> list[str]:
    """The first `keys` columns name a row, so each part of the table repeats them."""
    rows = [list(map(printable, row)) for row in rows]
    parts = [[row[: keys + 1] for row in rows]]
    for column in range(keys + 1, len(rows[0])):
        wider = [[*shown, row[column]] for shown, row in zip(parts[-1], rows, strict=True)]
        if natural_width(wider) <= width:
            parts[-1] = wider
        else:
            parts.append([[*row[:keys], row[column]] for row in rows])
    return [line for part in parts for line in ("", *_lines(part, width, rule))][1:]


def _lines(rows: Rows, width: int, rule: str) -> list[str]:
    """Only the last column can be too wide. It wraps, or goes under the others if it cannot."""
    room = width - natural_width([row[:-1] for row in rows]) - GAP
    cells = [[*([cell] for cell in row[:-1]), wrapped(row[-1], room)] for row in rows]
    columns = zip(*cells, strict=True)
    widths = [max(cell_len(line) for cell in column for line in cell) for column in columns]
    if widths[-1] > room:
        return [line for row in rows for cell in row if cell for line in wrapped(cell, width)]
    heading, *body = (
        [
            (" " * GAP).join(map(set_cell_size, line, widths)).rstrip()
            for line in zip_longest(*row, fillvalue="")
        ]
        for row in cells
    )
    underline = rule * (sum(widths) + GAP * (len(widths) - 1))
    return [*heading, underline, *(line for row in body for line in row)]
