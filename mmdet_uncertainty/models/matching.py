"""Which labelled object a detection learns its error from."""

from mmdet.structures.bbox import bbox_overlaps, get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

MATCH_IOU = 0.5


def match_to_labels(
    candidates: InstanceData, truth: InstanceData, best_only: bool = False
) -> tuple[Tensor, Tensor]:
    """Indices of the candidates that are detections of a labelled object, and those objects' boxes.

    With ``best_only``, each object gets the candidate that it overlaps most, however poor.
    """
    targets = get_box_tensor(truth.bboxes)
    if len(candidates) == 0 or len(targets) == 0:
        return candidates.labels[:0], targets[:0]
    overlaps = bbox_overlaps(candidates.bboxes.float(), targets)
    if best_only:
        return overlaps.argmax(dim=0), targets
    best, nearest = (overlaps * (candidates.labels[:, None] == truth.labels)).max(dim=1)
    matched = (best >= MATCH_IOU).nonzero()[:, 0]
    return matched, targets[nearest[matched]]
