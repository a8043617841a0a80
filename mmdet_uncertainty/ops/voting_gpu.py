"""The GPU kernels of suppression and voting, in Triton.

Suppression is a chain of picks, so each image gets one program, whose every pass over the
candidates decays their scores and finds the next pick. Votes depend only on the original boxes,
so each pick then gets a program of its own. The images lie end to end; ``starts`` cuts them apart.
"""

import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import voting_terms as terms

_HARD, _LINEAR = tl.constexpr(terms.HARD), tl.constexpr(terms.LINEAR)
_GONE = tl.constexpr(-1.0)  # the score of a box that was picked or dropped; it still votes


@triton.jit
def _iou(boxes, labels, pick, at, inside):  # type: ignore[no-untyped-def]
    """Of the box ``pick`` with the boxes ``at``; 0 across classes."""
    x1, y1 = tl.load(boxes + 4 * pick), tl.load(boxes + 4 * pick + 1)
    x2, y2 = tl.load(boxes + 4 * pick + 2), tl.load(boxes + 4 * pick + 3)
    left, top = tl.load(boxes + 4 * at, inside, 0.0), tl.load(boxes + 4 * at + 1, inside, 0.0)
    right = tl.load(boxes + 4 * at + 2, inside, 0.0)
    bottom = tl.load(boxes + 4 * at + 3, inside, 0.0)
    width = tl.minimum(x2, right) - tl.maximum(x1, left)
    height = tl.minimum(y2, bottom) - tl.maximum(y1, top)
    shared = width * height
    same_class = tl.load(labels + at, inside, -1) == tl.load(labels + pick)
    meets = same_class & (width > 0) & (height > 0) & (shared > 0)
    union = (x2 - x1) * (y2 - y1) + (right - left) * (bottom - top) - shared
    return tl.where(meets, tl.minimum(shared / tl.where(meets, union, 1.0), 1.0), 0.0)


# Triton would make a constant of a `max_num` of 1, and compile again for each kind of number.
@triton.jit(do_not_specialize=['max_num'])
def _suppress(  # type: ignore[no-untyped-def]
    boxes, labels, live, starts, keep, final, counts, max_num, threshold, per_sigma, min_score,
    METHOD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    image = tl.program_id(0)
    start, end = tl.load(starts + image), tl.load(starts + image + 1)
    pick, picks, searching = start, start * 0, start < end
    while searching & (picks < max_num):
        best, best_at = tl.full([BLOCK], _GONE, tl.float32), tl.zeros([BLOCK], tl.int32)
        first, stop = start, tl.where(picks > 0, end, start)  # the first pass decays nothing
        while first < end:
            at = first + tl.arange(0, BLOCK)
            score = tl.load(live + at, at < end, _GONE)
            iou = _iou(boxes, labels, pick, at, (score >= 0) & (at < stop))
            if METHOD == _HARD:
                decayed = tl.where(iou > threshold, _GONE, score)
            elif METHOD == _LINEAR:
                decayed = tl.where(iou >= threshold, score * (1 - iou), score)
            else:
                decayed = score * tl.exp(-iou * iou * per_sigma)
            gone = (score < 0) | (decayed < min_score) | ((at == pick) & (at < stop))
            score = tl.where(gone, _GONE, decayed)
            tl.store(live + at, score, at < end)
            best_at = tl.where(score > best, at, best_at)
            best = tl.maximum(best, score)
            first += BLOCK
        tl.debug_barrier()
        top = tl.max(best, 0)
        pick = tl.min(tl.where(best == top, best_at, end), 0)  # among equals, the earliest
        searching = top >= 0
        tl.store(keep + image * max_num + picks, pick - start, searching)
        tl.store(final + image * max_num + picks, top, searching)
        picks += searching.to(tl.int32)
    tl.store(counts + image, picks)


@triton.jit(do_not_specialize=['max_num'])
def _vote(  # type: ignore[no-untyped-def]
    boxes,
    labels,
    weights,
    starts,
    keep,
    counts,
    voted,
    spreads,
    max_num,
    per_sigma_t,
    BLOCK: tl.constexpr,
):
    slot = tl.program_id(0)
    image = slot // max_num
    if slot % max_num < tl.load(counts + image):
        first, end = tl.load(starts + image), tl.load(starts + image + 1)
        pick, edges = first + tl.load(keep + slot).to(tl.int32), tl.arange(0, 4)
        own = tl.load(boxes + 4 * pick + edges)
        totals, offsets = tl.zeros([BLOCK, 4], tl.float32), tl.zeros([BLOCK, 4], tl.float32)
        shares, squares = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK, 4], tl.float32)
        while first < end:
            at = first + tl.arange(0, BLOCK)
            iou = _iou(boxes, labels, pick, at, at < end)
            cells, votes = 4 * at[:, None] + edges[None, :], (iou > 0)[:, None]
            closeness = tl.exp(-(1 - iou) * (1 - iou) * per_sigma_t)
            weight = closeness[:, None] * tl.load(weights + cells, votes, 0.0)
            totals += weight
            offset = tl.load(boxes + cells, votes, 0.0) - own[None, :]
            offsets += weight * offset
            share = iou * iou * iou * iou
            shares += share * share
            squares += (share * share)[:, None] * offset * offset
            first += BLOCK
        spread = tl.sqrt(tl.sum(squares, 0) / tl.maximum(tl.sum(shares, 0), 1.0))
        tl.store(spreads + 4 * slot + edges, spread)
        total = tl.sum(totals, 0)
        # An empty box overlaps nothing, not even itself, and stays where it is.
        tl.store(
            voted + 4 * slot + edges, own + tl.sum(offsets, 0) / tl.where(total > 0, total, 1.0)
        )


@torch.no_grad()
def vote_batch(images: Sequence[Sequence[Tensor]], rule: terms.Rule) -> list[terms.Picks]:
    """No input value is ever an address, so bad ones can be reported after the kernels have run."""
    device, sizes = images[0][0].device, [len(image[0]) for image in images]
    *reals, labels = (torch.cat(field).to(device).contiguous() for field in zip(*images))
    boxes, scores, stds = (field.float() for field in reals)
    faults = terms.faults_of(boxes, scores, stds, labels.long())
    labels = labels.long().masked_fill(scores < rule.min_score, -2)  # these meet no pick
    starts = torch.tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32).to(
        device, non_blocking=True
    )
    shape = len(images), min(rule.max_num, max(sizes))
    voted, final, keep = boxes.new_empty(*shape, 4), boxes.new_empty(shape), labels.new_empty(shape)
    spreads, counts = torch.empty_like(voted), starts.new_zeros(len(images))

    weights = stds.clamp(terms.MIN_STD, terms.MAX_STD) ** -2
    if rule.by_score:
        weights *= scores.clamp(terms.MIN_TRUST, terms.MAX_TRUST)[:, None]
    if keep.numel():
        with torch.cuda.device_of(boxes):
            _suppress[(len(images),)](
                boxes, labels, scores.clone(), starts, keep, final, counts, shape[1],
                rule.iou_threshold, rule.per_sigma, rule.min_score,
                METHOD=rule.method, BLOCK=2048, num_warps=16,
            )  # fmt: skip
            _vote[(keep.numel(),)](
                boxes, labels, weights, starts, keep, counts, voted, spreads, shape[1],
                rule.per_sigma_t, BLOCK=512,
            )  # fmt: skip

    outcome = torch.cat([faults, counts]).tolist()
    terms.raise_first(outcome[:4])
    return [
        terms.Picks(*(part[image, :count] for part in (voted, final, keep, spreads)))
        for image, count in enumerate(outcome[4:])
    ]
