"""Blocks as plain text, for a terminal."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from nbgpu.views.blocks import SYMBOLS, Block, Cell, Figures, Fold, Note, Statement, Table, Verbatim

_UNPRINTABLE = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Without the control characters that a terminal would obey and XML forbids."""
    return _UNPRINTABLE.sub("", text)


def render(blocks: Sequence[Block]) -> str:
    paragraphs = ("\n".join(line.rstrip() for line in _lines(block)) for block in blocks)
    return printable("\n\n".join(filter(None, paragraphs)))


def _lines(block: Block) -> Iterator[str]:
    match block:
        case Statement():
            yield f"{SYMBOLS[block.tone]} {block.text}"
            yield from (f"  {line}" for line in block.evidence)
            if block.advice:
                yield f"  {block.advice_label}   {block.advice}"
        case Table():
            yield from _table(block)
        case Figures():
            yield "  " + "   ".join(f"{label} {value}" for label, value in block.items)
        case Note() | Verbatim():
            yield from (f"  {line}" for line in block.text.splitlines())
        case Fold() if block.open or block.in_text:
            yield f"  {block.title}"
            yield from (f"  {line}" for inner in block.blocks for line in _lines(inner))


def _table(table: Table) -> Iterator[str]:
    rows = [[cell_text(cell) for cell in row] for row in [table.header, *table.rows] if row]
    widths: dict[int, int] = {}
    for row in rows:
        for at, cell in enumerate(row):
            widths[at] = max(widths.get(at, 0), len(cell))
    for row in rows:
        cells = (
            cell.rjust(widths[at]) if at in table.numeric else cell.ljust(widths[at]) for at, cell in enumerate(row)
        )
        yield "  " + "   ".join(cells)


def cell_text(cell: str | Cell) -> str:
    text = cell if isinstance(cell, str) else f"{SYMBOLS[cell.tone]} {cell.text}" if cell.tone else cell.text
    return text.replace("\n", " ")
