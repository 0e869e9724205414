"""List the cells of the sweep: how many pieces of what size, back to back or after idleness."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
#: The bytes that each side holds, within which the pieces are shuffled.
MEMORY = 2 * GIB
IDLE_SECONDS = 0.02
_COUNTS = 1, 2, 8, 32, 64, 128, 512, 2048, 8192, 32_768


@dataclass(frozen=True)
class Cell:
    """One kind of transfer to time."""

    pieces: int
    piece_bytes: int
    #: Whether the sender sleeps for `IDLE_SECONDS` before each transfer.
    idle: bool = False

    @property
    def nbytes(self) -> int:
        return self.pieces * self.piece_bytes

    @property
    def label(self) -> str:
        """Such as "8x32KiB", or "8x32KiB-idle"."""
        units = ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)
        unit, size = next((unit, size) for unit, size in units if self.piece_bytes >= size)
        return f"{self.pieces}x{self.piece_bytes // size}{unit}{'-idle' if self.idle else ''}"

    @property
    def name(self) -> str:
        """Such as "few", or "few-idle". Most cells have none."""
        name = _NAMES.get(replace(self, idle=False), "")
        return f"{name}-idle" if self.idle else name


NAMED = {
    "small": Cell(1, 4 * KIB),
    "1MiB": Cell(1, MIB),
    "32MiB": Cell(1, 32 * MIB),
    "bulk": Cell(1, GIB),
    "few": Cell(8, 32 * KIB),
    "prompt": Cell(2048, 32 * KIB),
    "kv": Cell(32_768, 32 * KIB),
    "fine": Cell(32_768, 4 * KIB),
}
_NAMES = {cell: name for name, cell in NAMED.items()}
CELLS = sorted(
    {
        *(Cell(1, 4 * KIB * 4**step) for step in range(10)),
        *(Cell(count, size) for size in (4 * KIB, 32 * KIB) for count in _COUNTS),
        *NAMED.values(),
        *(replace(NAMED[name], idle=True) for name in ("small", "few", "prompt")),
    },
    # An engine that hangs loses its remaining cells, and many pieces are the likeliest cause.
    key=lambda cell: (cell.pieces, cell.piece_bytes, cell.idle),
)


def matching(patterns: Sequence[str]) -> list[Cell]:
    """The cells whose label or name matches a shell pattern. "named" means all with a name."""
    chosen: set[Cell] = set()
    for pattern in patterns:
        found = {
            cell
            for cell in CELLS
            if fnmatchcase(cell.label, pattern)
            or (cell.name and (pattern == "named" or fnmatchcase(cell.name, pattern)))
        }
        if not found:
            raise ValueError(f"no cell matches {pattern!r}")
        chosen |= found
    return [cell for cell in CELLS if cell in chosen]
