"""The two transforms of Winograd's F(4×4, 3×3), compiled. See ``cpu_layers``.

Each works on ``LANES`` channels at a time, in a scratch array whose constant offsets let LLVM
vectorise it. Maps are flat ``(B, H, W, C)``, and tiles flat ``(T, 36, C)``.
"""

import numpy as np
from numba import uint64

from ..jit import Array, kernel

LANES = 32
_CELLS = 36 * LANES
Size = tuple[int, int, int]
"""A map's ``(H, W, C)``."""
f = np.float32


@kernel(inline=True)
def _copy(source: Array, start: int, target: Array, at: int) -> None:
    for lane in range(LANES):
        target[uint64(at + lane)] = source[uint64(start + lane)]


@kernel({'contract'}, inline=True)
def _spread(cells: Array, first: int, step: int) -> None:
    """Six cells of a row or a column, times Bᵀ, in place."""
    for lane in range(LANES):
        at, by = uint64(first * LANES + lane), uint64(step * LANES)
        a, b, c = cells[at], cells[at + by], cells[at + by * uint64(2)]
        d, e, g = cells[at + by * uint64(3)], cells[at + by * uint64(4)], cells[at + by * uint64(5)]
        cells[at] = f(4) * a - f(5) * c + e
        cells[at + by] = (d + e) - f(4) * (b + c)
        cells[at + by * uint64(2)] = (e - d) + f(4) * (b - c)
        cells[at + by * uint64(3)] = (e - c) + f(2) * (d - b)
        cells[at + by * uint64(4)] = (e - c) - f(2) * (d - b)
        cells[at + by * uint64(5)] = f(4) * b - f(5) * d + g


@kernel({'contract'}, inline=True)
def _gather(cells: Array, first: int, step: int) -> None:
    """Six cells times Aᵀ, into the first four."""
    for lane in range(LANES):
        at, by = uint64(first * LANES + lane), uint64(step * LANES)
        a, b, c = cells[at], cells[at + by], cells[at + by * uint64(2)]
        d, e, g = cells[at + by * uint64(3)], cells[at + by * uint64(4)], cells[at + by * uint64(5)]
        cells[at] = a + (b + c) + (d + e)
        cells[at + by] = (b - c) + f(2) * (d - e)
        cells[at + by * uint64(2)] = (b + c) + f(4) * (d + e)
        cells[at + by * uint64(3)] = (b - c) + f(8) * (d - e) + g


@kernel(inline=True)
def _corner(tile: int, height: int, width: int) -> tuple[int, int, int]:
    """The image, row and column at which a tile's output starts."""
    across, down = (width + 3) // 4, (height + 3) // 4
    return tile // (across * down), 4 * (tile // across % down), 4 * (tile % across)


@kernel()
def to_tiles(maps: Array, shape: Size, tiles: Array, first: int) -> None:
    """Fill ``tiles``, from tile ``first`` on."""
    (height, width, channels), cells = shape, np.empty(_CELLS, np.float32)
    for tile in range(len(tiles) // (36 * channels)):
        image, top, left = _corner(first + tile, height, width)
        for channel in range(0, channels, LANES):
            for cell in range(36):
                y, x = top + cell // 6 - 1, left + cell % 6 - 1
                if 0 <= y < height and 0 <= x < width:
                    start = ((image * height + y) * width + x) * channels + channel
                    _copy(maps, start, cells, cell * LANES)
                else:
                    cells[cell * LANES : (cell + 1) * LANES] = 0
            for column in range(6):
                _spread(cells, column, 6)
            for row in range(6):
                _spread(cells, 6 * row, 1)
            for cell in range(36):
                _copy(cells, cell * LANES, tiles, (36 * tile + cell) * channels + channel)


@kernel()
def from_tiles(tiles: Array, bias: Array, maps: Array, shape: Size, first: int) -> None:
    """Write ``tiles`` into ``maps``, plus ``bias``."""
    (height, width, channels), cells = shape, np.empty(_CELLS, np.float32)
    for tile in range(len(tiles) // (36 * channels)):
        image, top, left = _corner(first + tile, height, width)
        for channel in range(0, channels, LANES):
            for cell in range(36):
                _copy(tiles, (36 * tile + cell) * channels + channel, cells, cell * LANES)
            for column in range(6):
                _gather(cells, column, 6)
            for row in range(min(4, height - top)):
                _gather(cells, 6 * row, 1)
                for column in range(min(4, width - left)):
                    at = ((image * height + top + row) * width + left + column) * channels + channel
                    for lane in range(LANES):
                        value = cells[uint64((6 * row + column) * LANES + lane)]
                        maps[uint64(at + lane)] = value + bias[uint64(channel + lane)]
