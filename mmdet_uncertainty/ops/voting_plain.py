"""Suppression and voting in plain torch: for ONNX, and for a device that has no kernel.

No step branches on a value, so a trace holds for any input. The one loop is ``Suppression``.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import voting_terms as terms

_GONE = -1.0
_CHUNK = 4_000_000  # pairs of a pick and a candidate


def _ious(rows: Tensor, table: Tensor) -> Tensor:
    """``(K, N)``, for ``K`` of the ``(6, N)`` columns x1, y1, x2, y2, area and label."""
    own = table.index_select(1, rows)[..., None]
    sides = torch.minimum(own[2:4], table[2:4, None]) - torch.maximum(own[:2], table[:2, None])
    width, height = sides.clamp(min=0).unbind(0)
    shared = width * height * (own[5] == table[5])
    return (shared / (own[4] + table[4] - shared).clamp(min=1e-30)).clamp(max=1)


def pick_one(live: Tensor, table: Tensor, floor: Tensor, rule: terms.Rule) -> tuple[Tensor, ...]:
    """Whether any candidate is left afterwards, their scores, and the pick's row and score."""
    score, row = live.max(dim=0, keepdim=True)
    iou = _ious(row, table)[0]
    if rule.method == terms.HARD:
        decayed = live.masked_fill(iou > rule.iou_threshold, _GONE)
    elif rule.method == terms.LINEAR:
        decayed = live * (1 - iou * (iou >= rule.iou_threshold))
    else:
        decayed = live * torch.exp(iou * iou * -rule.per_sigma)
    live = decayed.masked_fill((live < 0) | (decayed < floor), _GONE).scatter(0, row, _GONE)
    return live.max() >= 0, live, row, score


class Suppression(torch.autograd.Function):
    """``pick_one`` again and again. A trace has one node for it, which ``export`` fills in."""

    @staticmethod
    def forward(ctx: Any, live: Tensor, table: Tensor, floor: Tensor, rule: terms.Rule) -> Any:
        picks: list[Any] = []
        while len(picks) < max(rule.max_num, 1):
            goes_on, live, *pick = pick_one(live, table, floor, rule)
            picks.append(pick)
            if not goes_on:
                break
        return tuple(map(torch.stack, zip(*picks)))

    @staticmethod
    def symbolic(graph: Any, live: Any, table: Any, floor: Any, rule: terms.Rule) -> Any:
        settings = repr([rule.method, rule.iou_threshold, rule.per_sigma, rule.max_num])
        outputs = graph.op('unfilled::Suppression', live, table, floor, rule_s=settings, outputs=2)
        for output, dtype in zip(outputs, (torch.long, torch.float32)):
            output.setType(live.type().with_dtype(dtype).with_sizes([None, 1]))
        return outputs


def _vote(rows: Tensor, table: Tensor, weights: Tensor, rule: terms.Rule) -> tuple[Tensor, Tensor]:
    """``(K, 4)`` voted boxes and spreads."""
    iou, own = _ious(rows, table), table[:4].index_select(1, rows)
    closeness = torch.exp((1 - iou) * (1 - iou) * -rule.per_sigma_t) * (iou > 0)
    shares = iou.square().square().square()
    shifts, squares = [], []
    for edge in range(4):
        offsets = table[edge] - own[edge][:, None]
        shifts.append((closeness * offsets) @ weights[:, edge : edge + 1])
        squares.append((shares * offsets * offsets).sum(dim=1, keepdim=True))
    totals = closeness @ weights  # 0 for an empty box, which stays where it is
    voted = own.T + torch.cat(shifts, dim=1) / totals.masked_fill(totals == 0, 1)
    return voted, (torch.cat(squares, dim=1) / shares.sum(dim=1, keepdim=True).clamp(min=1)).sqrt()


def _vote_image(image: Sequence[Tensor], rule: terms.Rule) -> terms.Picks:
    # One more candidate, which is never returned, so that no tensor is empty.
    boxes, stds = (F.pad(part.float(), (0, 0, 0, 1)) for part in (image[0], image[2]))
    scores, labels = (F.pad(part.float(), (0, 1), value=_GONE) for part in (image[1], image[3]))
    floor = scores.new_zeros(()) + rule.min_score
    out, areas = scores < floor, (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    table = torch.cat([boxes.T, areas[None], labels.masked_fill(out, -1)[None]])
    weights = 1 / stds.clamp(terms.MIN_STD, terms.MAX_STD).square()
    if rule.by_score:
        weights = weights * scores.clamp(terms.MIN_TRUST, terms.MAX_TRUST)[:, None]
    loop = Suppression.apply(
        scores.masked_fill(out, _GONE), table, floor, rule._replace(min_score=0)
    )
    rows, final = (part[:, 0] for part in loop)
    chunks = [rows] if torch.jit.is_tracing() else rows.split(_CHUNK // len(scores) + 1)
    voted, spreads = map(torch.cat, zip(*(_vote(part, table, weights, rule) for part in chunks)))
    real = (final >= 0).nonzero()[: rule.max_num, 0]
    return terms.Picks(voted[real], final[real], rows[real], spreads[real])


@torch.no_grad()
def vote_batch(images: Sequence[Sequence[Tensor]], rule: terms.Rule) -> list[terms.Picks]:
    for image in () if torch.jit.is_tracing() else images:
        terms.raise_first(terms.faults_of(*image).tolist())
    return [_vote_image(image, rule) for image in images]
