"""Tables and bars, in plain text that survives any terminal and a paste into a ticket."""

from collections.abc import Sequence

_BAR_WIDTH = 24


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(f"    {line}" for line in lines)


def bar(size: int, full_size: int) -> str:
    return "#" * -(-size * _BAR_WIDTH // max(full_size, 1))
