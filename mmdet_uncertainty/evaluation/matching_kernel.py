"""COCO's greedy matching, compiled."""

import numpy as np

from ..jit import Array, kernel


@kernel()
def match_groups(
    boxes: Array,
    truths: Array,
    crowd: Array,
    ignored: Array,
    first: Array,
    last: Array,
    thresholds: Array,
) -> Array:
    """For each IoU threshold and detection, the index of its label, or -1.

    Detections come best first within each image and class, and ``first[d]:last[d]`` are the labels
    of detection ``d``'s image and class. A label that counts is preferred to an ignored one.
    """
    matches = np.full((len(thresholds), len(boxes)), -1, np.int32)
    taken = np.zeros((len(thresholds), len(truths)), np.bool_)
    overlaps = np.empty(len(truths))
    for d in range(len(boxes)):
        x1, y1, x2, y2 = boxes[d, 0], boxes[d, 1], boxes[d, 2], boxes[d, 3]
        area, largest = (x2 - x1) * (y2 - y1), 0.0
        for g in range(first[d], last[d]):
            width = min(x2, truths[g, 2]) - max(x1, truths[g, 0])
            height = min(y2, truths[g, 3]) - max(y1, truths[g, 1])
            overlaps[g] = 0
            if width > 0 and height > 0:
                truth_area = (truths[g, 2] - truths[g, 0]) * (truths[g, 3] - truths[g, 1])
                union = area if crowd[g] else area + truth_area - width * height
                overlaps[g] = width * height / union
                largest = max(largest, overlaps[g])
        for t in range(len(thresholds)):
            if largest < thresholds[t]:
                continue
            best = -1
            for g in range(first[d], last[d]):
                if overlaps[g] < thresholds[t] or (taken[t, g] and not crowd[g]):
                    continue
                if (
                    best < 0
                    or (ignored[best] and not ignored[g])
                    or ignored[g] == ignored[best]
                    and overlaps[g] >= overlaps[best]
                ):
                    best = g
            if best >= 0:
                matches[t, d], taken[t, best] = best, True
    return matches
