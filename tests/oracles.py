"""Slow, obvious versions of the kernels, and inputs for them."""

import math

import torch
from torchvision.ops import box_iou


def iou(a, b):
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    if width <= 0 or height <= 0:
        return 0.0
    areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return width * height / (areas - width * height)


def slow_vote(
    boxes,
    scores,
    stds,
    labels,
    method='gaussian',
    iou_threshold=0.5,
    sigma=0.5,
    sigma_t=0.02,
    min_score=1e-3,
    max_num=-1,
    weight_by_score=False,
):
    boxes, scores, stds, labels = (t.tolist() for t in (boxes, scores, stds, labels))
    entrants = [i for i, score in enumerate(scores) if score >= min_score]
    waiting, picks = {i: scores[i] for i in entrants}, []
    while waiting and len(picks) != max_num:
        best = max(waiting, key=lambda i: (waiting[i], -i))
        score = waiting.pop(best)
        overlaps = {i: iou(boxes[best], boxes[i]) for i in entrants if labels[i] == labels[best]}
        voted = []
        for edge in range(4):
            weights = {
                i: math.exp(-((1 - overlap) ** 2) / sigma_t)
                / stds[i][edge] ** 2
                * (scores[i] if weight_by_score else 1)
                for i, overlap in overlaps.items()
                if overlap > 0
            }
            voted.append(
                sum(w * boxes[i][edge] for i, w in weights.items()) / sum(weights.values())
            )
        picks.append((voted, score, best))
        for i in overlaps.keys() & waiting.keys():
            if method == 'gaussian':
                waiting[i] *= math.exp(-(overlaps[i] ** 2) / sigma)
            elif overlaps[i] > iou_threshold:
                waiting[i] = waiting[i] * (1 - overlaps[i]) if method == 'linear' else -1
            if waiting[i] < min_score:
                del waiting[i]
    return picks


def candidates(count, classes, seed=0, per_object=12, dtype=torch.float32):
    """Jittered copies of a few objects: boxes, scores, stds and labels."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(*shape):
        return torch.rand(*shape, generator=generator, dtype=dtype)

    objects = max(count // per_object, 1)
    start, size = 400 * uniform(objects, 2), 30 + 90 * uniform(objects, 2)
    owner = (objects * uniform(count)).long()
    jitter = 0.4 * (uniform(count, 4) - 0.5) * size[owner].repeat(1, 2)
    boxes = torch.cat([start, start + size], dim=1)[owner] + jitter
    return (
        boxes,
        uniform(count),
        0.2 + uniform(count, 4),
        (classes * uniform(objects)).long()[owner],
    )


def slow_spreads(boxes, scores, labels, keep, min_score=1e-3):
    entrants = (scores >= min_score) & (labels[keep, None] == labels)
    weights = (box_iou(boxes[keep], boxes) ** 8 * entrants)[..., None]
    return ((weights * (boxes - boxes[keep, None]) ** 2).sum(1) / weights.sum(1)).sqrt()
