"""The CPU kernel of suppression and voting.

Candidates are sorted by class and then by place, and cut into blocks of ``LANES``. A block knows
its bounding box and its best score, and so does each group of blocks. So a pick finds the next box
from a few scores, and opens only those blocks of its class that it can overlap; one vectorised pass
over such a block both decays its scores and collects its votes. Memory is linear in the candidates.

A block is ten rows of ``LANES`` numbers in one flat array: with constant offsets from one
base, LLVM can prove that the rows do not alias. Unsigned indices spare numba's test for negative
ones, and the intrinsics below spare its branches; either would make a loop scalar.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from llvmlite import ir
from numba import extending, types
from torch import Tensor

from ..jit import Array, Kernel, Real, kernel
from . import voting_terms as terms
from .voting_terms import (
    GAUSSIAN,
    HARD,
    LINEAR,
    MAX_COORDINATE,
    MAX_STD,
    MAX_TRUST,
    MIN_STD,
    MIN_TRUST,
)

Box = tuple[Real, Real, Real, Real]
LANES = 32
X1, Y1, X2, Y2, SCORE, LABEL, WEIGHT = (row * LANES for row in range(7))
BLOCK = WEIGHT + 4 * LANES
GONE = -1.0  # the score of a box that was picked or dropped; it still votes
_UNKNOWN = np.int32(2**31 - 1)
# Its type hints count the context as a caller's argument.
intrinsic: Callable[..., Kernel] = extending.intrinsic
_SUMS = {'reassoc', 'contract', 'nsz', 'nnan', 'ninf'}


@intrinsic
def _float_from_bits(context: object, bits: types.Type) -> tuple[object, object]:
    def emit(context: object, builder: ir.IRBuilder, _: object, args: list[ir.Value]) -> ir.Value:
        return builder.bitcast(args[0], ir.FloatType())

    return types.float32(types.int32), emit


@intrinsic
def _where(
    context: object, condition: types.Type, yes: types.Type, no: types.Type
) -> tuple[object, object]:
    return yes(types.boolean, yes, yes), lambda context, builder, _, args: builder.select(*args)


@intrinsic
def _larger(context: object, a: types.Type, b: types.Type) -> tuple[object, object]:
    """``max`` of two finite numbers, in the one form that LLVM reduces in vectors."""

    def emit(context: object, builder: ir.IRBuilder, _: object, args: list[ir.Value]) -> ir.Value:
        kind = args[0].type
        maximum = builder.module.declare_intrinsic(
            'llvm.maxnum', [kind], ir.FunctionType(kind, [kind] * 2)
        )
        return builder.call(maximum, args, fastmath=('nnan', 'nsz'))

    return a(a, a), emit


def _decay(x: Real) -> Real:
    """``exp(-x)`` for ``x >= 0``."""
    return math.exp(-x)


@extending.overload(
    _decay, jit_options=dict(fastmath={'contract'}, error_model='numpy', forceinline=True)
)
def _vectorisable_decay(x):  # type: ignore[no-untyped-def]
    """A call to libm would make the whole loop scalar. Good to 2 units in float32's last place."""
    if x != types.float32:
        return lambda x: math.exp(-x)
    f = np.float32

    def decay(x):  # type: ignore[no-untyped-def]
        bounded = _where(x < f(60), x, f(60))  # beyond this, products turn subnormal and slow
        halvings = np.int32(bounded * f(1.442695041) + f(0.5))
        r = f(halvings) * f(0.693359375) - bounded - f(halvings) * f(2.12194440e-4)
        tail = f(1 / 24) + r * (f(1 / 120) + r * (f(1 / 720) + r * f(1 / 5040)))
        series = f(1) + r * (f(1) + r * (f(1 / 2) + r * (f(1 / 6) + r * tail)))
        value = series * _float_from_bits(np.int32((127 - halvings) << 23))
        return _where(x < f(60), value, f(0))

    return decay


@kernel(inline=True)
def _iou(box: Box, x1: Real, y1: Real, x2: Real, y2: Real, zero: Real) -> Real:
    """Strict arithmetic, so that a box's IoU with itself is 1 and thresholds fall as in mmcv."""
    width, height = min(box[2], x2) - max(box[0], x1), min(box[3], y2) - max(box[1], y1)
    shared = width * height
    iou = shared / ((box[2] - box[0]) * (box[3] - box[1]) + (x2 - x1) * (y2 - y1) - shared)
    return _where((width > zero) & (height > zero) & (shared > zero), iou, zero)


@kernel()
def _first_fault(boxes: Array, scores: Array, stds: Array, labels: Array) -> int:
    real = boxes.dtype.type
    flat_boxes, flat_stds = boxes.reshape(-1), stds.reshape(-1)
    boxes_ok = stds_ok = scores_ok = labels_ok = True
    for i in range(len(flat_boxes)):
        boxes_ok &= abs(flat_boxes[i]) <= real(MAX_COORDINATE)
        stds_ok &= flat_stds[i] >= real(0)
    for i in range(len(scores)):
        scores_ok &= abs(scores[i]) <= real(MAX_COORDINATE)
        labels_ok &= (labels[i] >= 0) & (labels[i] <= terms.MAX_LABEL)
    if not boxes_ok:
        return terms.BAD_BOX
    if not scores_ok:
        return terms.BAD_SCORE
    return terms.BAD_STD if not stds_ok else terms.OK if labels_ok else terms.BAD_LABEL


@kernel(_SUMS)
def _sort(boxes: Array, scores: Array, labels: Array, min_score: Real) -> tuple[Array, Array]:
    """A counting sort by class, then grid cell, of the candidates that reach ``min_score``.

    Returns their indices, and where each class's run starts. With more classes than candidates,
    some share a run; the label row keeps them apart.
    """
    real = boxes.dtype.type
    count = len(scores)
    runs = min(labels.max() + 1, count)
    side = max(1, min(1024, int(math.sqrt(4 * count / (runs * LANES)))))
    left = right = boxes[0, 0] + boxes[0, 2]
    top = bottom = boxes[0, 1] + boxes[0, 3]
    if side > 1:
        for i in range(count):
            x, y = boxes[i, 0] + boxes[i, 2], boxes[i, 1] + boxes[i, 3]
            left, right, top, bottom = min(left, x), max(right, x), min(top, y), max(bottom, y)
    per_x, per_y = real(side / (right - left + 1e-6)), real(side / (bottom - top + 1e-6))

    cells = side * side
    keys = np.empty(count, np.int32)
    starts = np.zeros(runs * cells + 3, np.int32)
    for i in range(count):
        label = labels[i]
        key = (label if label < runs else label % runs) * cells
        if side > 1:
            column = min(side - 1, max(0, int((boxes[i, 0] + boxes[i, 2] - left) * per_x)))
            row = min(side - 1, max(0, int((boxes[i, 1] + boxes[i, 3] - top) * per_y)))
            # Odd rows run backwards, so that a block which spans two rows stays compact.
            key += row * side + (side - 1 - column if row & 1 else column)
        keys[i] = key if scores[i] >= min_score else runs * cells
        starts[np.uint32(keys[i] + 2)] += 1
    for key in range(2, len(starts)):
        starts[key] += starts[key - 1]
    order = np.zeros(count + LANES, np.int32)  # whole blocks can be read
    for i in range(count):
        slot = np.uint32(keys[i] + 1)
        order[np.uint32(starts[slot])] = i
        starts[slot] += 1
    return order, starts[: runs * cells + 1 : cells]


@kernel(_SUMS, inline=True)
def _fill_block(
    data: Array,
    bounds: Array,
    block: int,
    order: Array,
    used: int,
    candidates: tuple[Array, ...],
    by_score: bool,
) -> None:
    boxes, scores, stds, labels = candidates
    real = data.dtype.type
    base = np.uint64(block * BLOCK)
    if used < LANES:  # spare lanes hold empty boxes, which neither vote nor get picked
        data[base : base + np.uint64(BLOCK)] = GONE
    for lane in range(used):
        i, at = np.uint32(order[np.uint64(block * LANES + lane)]), base + np.uint64(lane)
        for edge in range(4):
            data[at + np.uint64(X1 + edge * LANES)] = boxes[i, edge]
            data[at + np.uint64(WEIGHT + edge * LANES)] = stds[i, edge]
        data[at + np.uint64(SCORE)], data[at + np.uint64(LABEL)] = scores[i], labels[i]
    for lane in range(used):
        at = base + np.uint64(lane)
        trust = min(max(data[at + np.uint64(SCORE)], real(MIN_TRUST)), real(MAX_TRUST))
        for edge in range(4):
            cell = at + np.uint64(WEIGHT + edge * LANES)
            std = min(max(data[cell], real(MIN_STD)), real(MAX_STD))
            data[cell] = _where(by_score, trust, real(1)) / (std * std)
    for edge in range(4):
        sign = real(1 if edge >= 2 else -1)
        bounds[edge, block] = sign * _largest(data, block * BLOCK + edge * LANES, used, sign)


@kernel(_SUMS, inline=True)
def _largest(values: Array, start: int, count: int, sign: Real) -> Real:
    largest = values.dtype.type(-MAX_COORDINATE)
    for i in range(count):
        largest = _larger(largest, sign * values[np.uint64(start + i)])
    return largest


@kernel(inline=True)
def _offset(edge: Real, origin: Real) -> Real:
    """Strict, so that it is not multiplied out: far from the origin that would lose the vote."""
    return edge - origin


@kernel(_SUMS, inline=True)
def _visit_block(
    data: Array, block: int, box: Box, label: Real, rule: tuple[Real, ...]
) -> tuple[Real, tuple[Real, ...]]:
    """Decay one block's scores against ``box``, and return the best that remains.

    Also returns four sums for each edge: the votes' weights and weighted offsets from ``box``, and
    the spread's weights and weighted squares.
    """
    method, threshold, per_sigma, per_sigma_t, min_score = rule
    real = data.dtype.type
    zero, one = real(0), real(1)
    base = np.uint64(block * BLOCK)
    best = real(GONE)
    w0 = w1 = w2 = w3 = d0 = d1 = d2 = d3 = near = q0 = q1 = q2 = q3 = zero
    for lane in range(LANES):
        at = base + np.uint64(lane)
        x1, y1 = data[at + np.uint64(X1)], data[at + np.uint64(Y1)]
        x2, y2 = data[at + np.uint64(X2)], data[at + np.uint64(Y2)]
        iou = _where(data[at + np.uint64(LABEL)] == label, _iou(box, x1, y1, x2, y2, zero), zero)
        score = data[at + np.uint64(SCORE)]
        linear = _where((method == LINEAR) & (iou >= threshold), one - iou, one)
        left = score * _where(method == GAUSSIAN, _decay(iou * iou * per_sigma), linear)
        dropped = (score < zero) | (left < min_score) | ((method == HARD) & (iou > threshold))
        left = _where(dropped, real(GONE), left)
        data[at + np.uint64(SCORE)] = left
        best = _larger(best, left)

        closeness = _where(iou > zero, _decay((one - iou) * (one - iou) * per_sigma_t), zero)
        p0 = closeness * data[at + np.uint64(WEIGHT + X1)]
        p1 = closeness * data[at + np.uint64(WEIGHT + Y1)]
        p2 = closeness * data[at + np.uint64(WEIGHT + X2)]
        p3 = closeness * data[at + np.uint64(WEIGHT + Y2)]
        w0, w1, w2, w3 = w0 + p0, w1 + p1, w2 + p2, w3 + p3
        e0, e1 = _offset(x1, box[0]), _offset(y1, box[1])
        e2, e3 = _offset(x2, box[2]), _offset(y2, box[3])
        d0, d1, d2, d3 = d0 + p0 * e0, d1 + p1 * e1, d2 + p2 * e2, d3 + p3 * e3
        share = iou * iou * iou * iou
        share *= share
        near += share
        q0, q1 = q0 + share * e0 * e0, q1 + share * e1 * e1
        q2, q3 = q2 + share * e2 * e2, q3 + share * e3 * e3
    return best, (w0, w1, w2, w3, d0, d1, d2, d3, near, near, near, near, q0, q1, q2, q3)


@kernel(_SUMS, inline=True)
def _tied(best: Array, start: int, end: int, top: Real) -> tuple[np.int32, np.int32]:
    """The first place from ``start`` to ``end`` where ``best`` is ``top``, and past the last."""
    first, last = np.int32(end), np.int32(0)
    for at in range(start, end):
        tied = best[np.uint64(at)] == top
        first = min(first, _where(tied, np.int32(at), np.int32(end)))
        last = max(last, _where(tied, np.int32(at + 1), np.int32(0)))
    return first, last


@kernel(_SUMS, inline=True)
def _earliest(data: Array, order: Array, block: int, top: Real) -> np.int32:
    """``LANES * input index + lane`` of the block's first candidate with the score ``top``."""
    key = _UNKNOWN
    for lane in range(LANES):
        tied = data[np.uint64(block * BLOCK + SCORE + lane)] == top
        own = np.int32(order[np.uint64(block * LANES + lane)] * LANES + lane)
        key = min(key, _where(tied, own, _UNKNOWN))
    return key


@kernel(_SUMS, inline=True)
def _find(
    data: Array, order: Array, best: Array, leads: Array, blocks: int, span: int, top: Real
) -> tuple[int, int]:
    """The block and lane of the score ``top``. Among equal scores the earliest input wins.

    ``leads`` remembers each block's and group's winner until its scores change, or else equal
    scores would make every pick read them all.
    """
    winner = -1
    first, last = _tied(best, blocks, len(best), top)
    for group in range(first, last):
        if best[group] != top:
            continue
        if leads[0, group] == _UNKNOWN:
            start = (group - blocks) * span
            start, end = _tied(best, start, min(start + span, blocks), top)
            for block in range(start, end):
                if best[block] == top:
                    if leads[0, block] == _UNKNOWN:
                        leads[0, block] = _earliest(data, order, block, top)
                    if leads[0, block] < leads[0, group]:
                        leads[0, group], leads[1, group] = leads[0, block], block
        if winner < 0 or leads[0, group] < leads[0, winner]:
            winner = group
    return leads[1, winner], leads[0, winner] % LANES


@kernel(inline=True)
def _meets(bounds: Array, at: np.uint64, box: Box) -> bool:
    meets = (bounds[0, at] < box[2]) & (bounds[2, at] > box[0])
    return meets & (bounds[1, at] < box[3]) & (bounds[3, at] > box[1])


@kernel()
def _suppress_and_vote(
    boxes: Array,
    scores: Array,
    stds: Array,
    labels: Array,
    method: int,
    iou_threshold: float,
    per_sigma: float,
    per_sigma_t: float,
    min_score: float,
    max_num: int,
    by_score: bool,
) -> tuple[int, Array, Array, Array, Array]:
    """See ``var_voting_nms``. Returns a fault code, and the fields of ``Picks``."""
    real = boxes.dtype.type
    max_num = min(max_num, len(scores))
    voted, final = np.empty((max_num, 4), boxes.dtype), np.empty(max_num, boxes.dtype)
    keep, spreads = np.empty(max_num, np.int64), np.empty_like(voted)
    fault = _first_fault(boxes, scores, stds, labels)
    if fault != terms.OK or max_num == 0:
        return fault, voted[:0], final[:0], keep[:0], spreads[:0]

    rule = (
        np.int32(method),
        real(iou_threshold),
        real(per_sigma),
        real(per_sigma_t),
        real(min_score),
    )
    order, run_starts = _sort(boxes, scores, labels, real(min_score))
    entrants = run_starts[-1]
    blocks = (entrants + LANES - 1) // LANES
    # In `bounds`, `best` and `leads`, the groups of `span` blocks follow the blocks.
    span = max(2 * LANES, int(math.sqrt(blocks)))
    groups = (blocks + span - 1) // span
    data, best = np.empty(blocks * BLOCK, boxes.dtype), np.empty(blocks + groups, boxes.dtype)
    bounds, leads = np.empty((4, len(best)), boxes.dtype), np.full((2, len(best)), _UNKNOWN)
    zero, one = real(0), real(1)
    sums, near = np.empty(16, boxes.dtype), np.empty(span + 1, np.int32)
    for block in range(blocks):
        used = min(LANES, entrants - block * LANES)
        _fill_block(data, bounds, block, order, used, (boxes, scores, stds, labels), by_score)
        best[block] = _largest(data, block * BLOCK + SCORE, used, one)
    for group in range(groups):
        start, used = group * span, min(span, blocks - group * span)
        best[blocks + group] = _largest(best, start, used, one)
        for edge in range(4):
            sign = real(1 if edge >= 2 else -1)
            bounds[edge, blocks + group] = sign * _largest(bounds[edge], start, used, sign)

    picks = 0
    while picks < max_num:
        top = _largest(best, blocks, groups, one)
        if top < 0:
            break
        home, lane = _find(data, order, best, leads, blocks, span, top)
        index = order[home * LANES + lane]
        data[home * BLOCK + SCORE + lane] = GONE
        box = (boxes[index, 0], boxes[index, 1], boxes[index, 2], boxes[index, 3])
        run = labels[index] % (len(run_starts) - 1)
        first, last = run_starts[run] // LANES, (run_starts[run + 1] + LANES - 1) // LANES
        sums[:] = 0
        for group in range(first // span, (last + span - 1) // span):
            start, count = group * span, 0
            if not (
                _meets(bounds, np.uint64(blocks + group), box) | (start <= home < start + span)
            ):
                continue
            for block in range(max(first, start), min(last, start + span)):
                near[np.uint64(count)] = block
                # No branch, which would often be mispredicted.
                count += _meets(bounds, np.uint64(block), box) | (block == home)
            for visit in range(count):
                block = near[visit]
                best[block], parts = _visit_block(data, block, box, real(labels[index]), rule)
                leads[0, block] = _UNKNOWN
                for part in range(16):
                    sums[part] += parts[part]
            if count:
                best[blocks + group] = _largest(best, start, min(span, blocks - start), one)
                leads[0, blocks + group] = _UNKNOWN
        for edge in range(4):
            # An empty box overlaps nothing, not even itself, and stays where it is.
            shift = _where(sums[edge] > 0, sums[4 + edge] / sums[edge], zero)
            voted[picks, edge] = box[edge] + shift
            spreads[picks, edge] = math.sqrt(sums[12 + edge] / max(sums[8 + edge], one))
        final[picks], keep[picks] = top, index
        picks += 1
    return terms.OK, voted[:picks], final[:picks], keep[:picks], spreads[:picks]


def _as_array(tensor: Tensor, dtype: torch.dtype) -> Array:
    if tensor.dtype is not dtype:
        tensor = tensor.to(dtype)
    return tensor.contiguous().numpy(force=True)


def vote_batch(images: Sequence[Sequence[Tensor]], rule: terms.Rule) -> list[terms.Picks]:
    """Tensors on any other device make the round trip."""
    batch = []
    for boxes, scores, stds, labels in images:
        real = torch.float64 if boxes.dtype is torch.float64 else torch.float32
        reals = _as_array(boxes, real), _as_array(scores, real), _as_array(stds, real)
        fault, *arrays = _suppress_and_vote(*reals, _as_array(labels, torch.int64), *rule)
        if fault:
            raise terms.fault_error(fault)
        picks = map(torch.from_numpy, arrays)
        batch.append(terms.Picks(*picks if boxes.is_cpu else (p.to(boxes.device) for p in picks)))
    return batch
