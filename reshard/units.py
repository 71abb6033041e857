"""Sizes, times and tables as people read them."""

from collections.abc import Sequence


def format_bytes(count: float) -> str:
    """Return a size in binary units.

    >>> format_bytes(512), format_bytes(33030144)
    ('512 B', '31.5 MiB')
    """
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.4g} {unit}"


def format_seconds(seconds: float) -> str:
    """Return a duration in the unit that suits it.

    >>> format_seconds(0.00025), format_seconds(2)
    ('250 us', '2 s')
    """
    if seconds >= 1 or seconds == 0:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} us"


def format_flops(count: float) -> str:
    """Return a number of floating-point operations.

    >>> format_flops(12), format_flops(3.5e13)
    ('12 FLOP', '35 TFLOP')
    """
    for prefix in ("", "k", "M", "G", "T", "P"):
        if count < 999.5 or prefix == "P":
            break
        count /= 1000
    return f"{count:.3g} {prefix}FLOP"


def format_table(rows: Sequence[Sequence[object]], indent: str = "  ") -> str:
    """Return rows as left-aligned columns."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def counted(count: int, noun: str) -> str:
    """Return a count with its noun.

    >>> counted(1, "round"), counted(2048, "round")
    ('1 round', '2,048 rounds')
    """
    return f"{count:,} {noun}{'s' * (count != 1)}"
