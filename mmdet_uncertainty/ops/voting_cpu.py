"""The CPU kernel of suppression and voting.

Candidates are sorted by class and then by place, and cut into blocks of ``LANES``. A block knows
its bounding box and its best score. So a pick reads one score per block to find the next box, and
opens only those blocks of its class that it can overlap; one vectorised pass over such a block
both decays its scores and collects its votes. Memory is linear in the candidates.

A block is ten rows of ``LANES`` numbers in one flat array: with constant offsets from one
base, LLVM can prove that the rows do not alias. Unsigned indices spare numba's test for negative
ones, and the intrinsics below spare its branches; either would make a loop scalar.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import extending, types
from torch import Tensor

from ..jit import kernel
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

LANES = 32
X1, Y1, X2, Y2, SCORE, LABEL, WEIGHT = (row * LANES for row in range(7))
BLOCK = WEIGHT + 4 * LANES
GONE = -1.0  # the score of a box that was picked or dropped; it still votes
intrinsic: Any = extending.intrinsic  # its type hints count the context as a caller's argument
_SUMS = {'reassoc', 'contract', 'nsz', 'nnan', 'ninf'}


@intrinsic
def _float_from_bits(context: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(types.float32))

    return types.float32(types.int32), emit


@intrinsic
def _where(context: Any, condition: Any, yes: Any, no: Any) -> Any:
    return yes(types.boolean, yes, yes), lambda context, builder, _, args: builder.select(*args)


@intrinsic
def _larger(context: Any, a: Any, b: Any) -> Any:
    """``max`` of two finite numbers, in the one form that LLVM reduces in vectors."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = args[0].type
        maximum = builder.module.declare_intrinsic(
            'llvm.maxnum', [kind], ir.FunctionType(kind, [kind] * 2)
        )
        return builder.call(maximum, args, fastmath=('nnan', 'nsz'))

    return a(a, a), emit


def _decay(x: Any) -> Any:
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
def _iou(box: Any, x1: Any, y1: Any, x2: Any, y2: Any, zero: Any) -> Any:
    """Strict arithmetic, so that a box's IoU with itself is 1 and thresholds fall as in mmcv."""
    width, height = min(box[2], x2) - max(box[0], x1), min(box[3], y2) - max(box[1], y1)
    shared = width * height
    iou = shared / ((box[2] - box[0]) * (box[3] - box[1]) + (x2 - x1) * (y2 - y1) - shared)
    return _where((width > zero) & (height > zero) & (shared > zero), iou, zero)


@kernel()
def _first_fault(boxes: Any, scores: Any, stds: Any, labels: Any) -> int:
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
def _sort(boxes: Any, scores: Any, labels: Any, min_score: Any) -> Any:
    """A counting sort by class, then grid cell, of the candidates that reach ``min_score``.

    Returns their indices, and where each class's run starts. With more classes than candidates,
    some share a run; the label row keeps them apart.
    """
    real = boxes.dtype.type
    count = len(scores)
    runs = min(labels.max() + 1, count)
    side = max(1, min(64, int(math.sqrt(4 * count / (runs * LANES)))))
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
    data: Any, bounds: Any, block: int, order: Any, used: int, candidates: Any, by_score: bool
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
def _largest(values: Any, start: int, count: int, sign: Any) -> Any:
    largest = values.dtype.type(-MAX_COORDINATE)
    for i in range(count):
        largest = _larger(largest, sign * values[np.uint64(start + i)])
    return largest


@kernel(inline=True)
def _offset(edge: Any, origin: Any) -> Any:
    """Strict, so that it is not multiplied out: far from the origin that would lose the vote."""
    return edge - origin


@kernel(_SUMS, inline=True)
def _visit_block(data: Any, block: int, box: Any, label: Any, rule: Any) -> Any:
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
def _find(data: Any, best: Any, order: Any, top: Any) -> Any:
    """The block and lane of the score ``top``. Among equal scores the earliest input wins."""
    first, last = np.int32(len(best)), np.int32(0)
    for block in range(len(best)):
        first = min(first, _where(best[block] == top, np.int32(block), np.int32(len(best))))
        last = max(last, _where(best[block] == top, np.int32(block), np.int32(0)))
    never = np.int32(2**31 - 1)
    earliest, home = never, 0
    for block in range(first, last + 1):
        if best[block] == top:
            place = never
            for lane in range(LANES):
                tied = data[np.uint64(block * BLOCK + SCORE + lane)] == top
                key = np.int32(order[np.uint64(block * LANES + lane)] * LANES + lane)
                place = min(place, _where(tied, key, never))
            if place < earliest:
                earliest, home = place, block
    return home, earliest % LANES


@kernel()
def _suppress_and_vote(
    boxes: Any,
    scores: Any,
    stds: Any,
    labels: Any,
    method: int,
    iou_threshold: float,
    per_sigma: float,
    per_sigma_t: float,
    min_score: float,
    max_num: int,
    by_score: bool,
) -> Any:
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
    data, bounds = np.empty(blocks * BLOCK, boxes.dtype), np.empty((4, blocks), boxes.dtype)
    best, near = np.empty(blocks, boxes.dtype), np.empty(blocks + 1, np.int32)
    zero, one, sums = real(0), real(1), np.empty(16, boxes.dtype)
    for block in range(blocks):
        used = min(LANES, entrants - block * LANES)
        _fill_block(data, bounds, block, order, used, (boxes, scores, stds, labels), by_score)
        best[block] = _largest(data, block * BLOCK + SCORE, used, one)

    picks = 0
    while picks < max_num:
        top = _largest(best, 0, blocks, one)
        if top < 0:
            break
        home, lane = _find(data, best, order, top)
        index = order[home * LANES + lane]
        data[home * BLOCK + SCORE + lane] = GONE
        box = (boxes[index, 0], boxes[index, 1], boxes[index, 2], boxes[index, 3])
        run, count = labels[index] % (len(run_starts) - 1), 0
        for block in range(run_starts[run] // LANES, (run_starts[run + 1] + LANES - 1) // LANES):
            at = np.uint64(block)
            meets = (bounds[0, at] < box[2]) & (bounds[2, at] > box[0])
            meets &= (bounds[1, at] < box[3]) & (bounds[3, at] > box[1])
            near[np.uint64(count)] = block
            count += meets | (block == home)  # no branch, which would often be mispredicted
        sums[:] = 0
        for visit in range(count):
            block = near[visit]
            best[block], parts = _visit_block(data, block, box, real(labels[index]), rule)
            for part in range(16):
                sums[part] += parts[part]
        for edge in range(4):
            # An empty box overlaps nothing, not even itself, and stays where it is.
            shift = _where(sums[edge] > 0, sums[4 + edge] / sums[edge], zero)
            voted[picks, edge] = box[edge] + shift
            spreads[picks, edge] = math.sqrt(sums[12 + edge] / max(sums[8 + edge], one))
        final[picks], keep[picks] = top, index
        picks += 1
    return terms.OK, voted[:picks], final[:picks], keep[:picks], spreads[:picks]


def _as_array(tensor: Tensor, dtype: torch.dtype) -> Any:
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
