"""Sizes, times, names and tables as people read them."""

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

    >>> format_seconds(0.00025), format_seconds(0.0009999), format_seconds(2), format_seconds(3600)
    ('250 us', '1 ms', '2 s', '3,600 s')
    """
    for unit, scale in (("us", 1e6), ("ms", 1e3)):
        if 0 < seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s" if seconds < 999.5 else f"{seconds:,.0f} s"


def format_ratio(ratio: float) -> str:
    """Return how many times as much one figure is as another.

    >>> format_ratio(1.875), format_ratio(38001.25)
    ('1.88x', '38,001x')
    """
    return f"{ratio:.2f}x" if ratio < 100 else f"{ratio:,.0f}x"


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


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Return a count with its noun. Give the plural unless it just adds an s.

    >>> counted(1, "round"), counted(2048, "round"), counted(2, "axis", "axes")
    ('1 round', '2,048 rounds', '2 axes')
    """
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def quoted(name: str, otherwise: str = "the tensor") -> str:
    """Return a tensor's name for a message. One that is not in a tree has none.

    >>> quoted("h.0.bias"), quoted("")
    ("'h.0.bias'", 'the tensor')
    """
    return repr(name) if name else otherwise
