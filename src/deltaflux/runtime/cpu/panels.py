"""Move up to 16 rows of a tensor to and from tiles, along whichever of its dimensions is denser."""

from deltaflux.runtime.cpu.tiles import RUNS, Fetch, transpose
from deltaflux.runtime.cpu.vectors import LANES, Rows, address_of, jit, out_of_line, splat, vectors
from deltaflux.runtime.cpu.views import View, prefetch, read_strided, write_strided


@jit
def clear(x: Rows, count: int) -> None:
    out_of_line()
    for r in range(count):
        x[r] = splat(0)


@jit
def transpose_tile(to: Rows, tile: Rows) -> None:
    out_of_line()
    transpose(to, tile)


@jit
def read_tiles(x: View, address: int, height: int, width: int, to: Rows, pitch: int, transposed: bool) -> None:
    """Columns 16 c to 16 c + 15 become the tile at to + c pitch, or its transpose, padded with zeros."""
    out_of_line()
    downward = 0 < x.row < x.column
    if not downward:
        read_strided((address, x.dtype, x.row, x.column, height, width, 1, pitch), to)
    for c in range(vectors(width)):
        tile, filled = to + c * pitch, min(LANES, width - c * LANES) if downward else height
        if downward:
            read_strided((address + c * LANES * x.column, x.dtype, x.column, x.row, filled, height, 1, 1), tile)
        clear(tile + filled, LANES - filled)
        if downward != transposed:
            transpose_tile(tile, tile)


@jit
def write_tiles(x: View, address: int, height: int, width: int, tiles: Rows, pitch: int, transposed: bool) -> None:
    """The reverse of `read_tiles`. It may spoil the tiles."""
    out_of_line()
    downward = 0 < x.row < x.column
    for c in range(vectors(width)):
        tile, filled = tiles + c * pitch, min(LANES, width - c * LANES)
        if downward != transposed:
            transpose_tile(tile, tile)
        if downward:
            write_strided((address + c * LANES * x.column, x.dtype, x.column, x.row, filled, height, 1, 1), tile)
    if not downward:
        write_strided((address, x.dtype, x.row, x.column, height, width, 1, pitch), tiles)


@jit
def prefetch_tiles(x: View, address: int, height: int, width: int, part: int, parts: int) -> None:
    """Fetch one of `parts` shares of a matrix whose rows lie too far apart for the processor to foresee.

    A share is a diagonal, so that its page walks overlap and its lines fall in different sets of the cache.
    """
    out_of_line()
    if 0 < x.row < x.column:
        for c in range(part, width if height > 0 else 0, parts):
            prefetch(address + c * x.column)
        return
    step, size, pitch = max(64, x.column), width * x.column, x.row
    for r in range(height):
        offset = part * step
        while offset < size:
            prefetch(address + r * pitch + offset)
            offset += parts * step
        part = part + 1 if part + 1 < parts else 0


@jit
def fetch_tiles(x: View, address: int, width: int, depth: int, part: int, parts: int) -> Fetch:
    """A share of 16 rows for a product of this depth to fetch, which hides the wait. If it cannot, fetch it now."""
    out_of_line()
    if parts * RUNS < LANES or x.row < x.column:
        prefetch_tiles(x, address, LANES, width, part, parts)
    elif part * RUNS < LANES:
        for r in range(LANES if part == 0 else 0):  # Page walks overlap only when they start together.
            prefetch(address + r * x.row)
        return address + part * RUNS * x.row, x.row, (width * x.column + depth - 1) // depth
    return address, 0, 0


@jit
def fetch_rows(x: Rows, count: int, depth: int) -> Fetch:
    """`count` vectors for a product of this depth to fetch."""
    pitch = count * 4 * LANES // RUNS
    return address_of(x), pitch, (pitch + depth - 1) // depth
