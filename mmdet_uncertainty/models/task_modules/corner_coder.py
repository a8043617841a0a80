"""The KL paper's box coder: each edge is regressed by itself."""

from collections.abc import Sequence

import torch
from mmdet.models.task_modules import BaseBBoxCoder
from mmdet.registry import TASK_UTILS
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor, nn

from ...errors import InputError
from ...ops.boxes import clip_to_image, edge_sides


@TASK_UTILS.register_module()
class CornerBBoxCoder(BaseBBoxCoder, nn.Module):
    """``t_x1 = (x1 - x1_anchor) / w_anchor``, and likewise for y1, x2 and y2.

    It is a module so that it leaves a mark in checkpoints: centre-size weights have the same
    shape, and would load without complaint and give wrong boxes.

    Args:
        target_means: subtracted from the four offsets.
        target_stds: divide the four offsets; 0.1 is the paper's scale of 10.
        clip_border: clip decoded boxes to the image.
    """

    def __init__(
        self,
        target_means: Sequence[float] = (0, 0, 0, 0),
        target_stds: Sequence[float] = (0.1, 0.1, 0.1, 0.1),
        clip_border: bool = True,
    ) -> None:
        nn.Module.__init__(self)
        BaseBBoxCoder.__init__(self)
        self.means, self.stds, self.clip_border = target_means, target_stds, clip_border
        self.register_buffer('codes_corners', torch.ones(()))

    def encode(self, bboxes: Tensor, gt_bboxes: Tensor) -> Tensor:
        """``(N, 4)`` xyxy anchors and labels to ``(N, 4)`` offsets."""
        anchors, labels = get_box_tensor(bboxes).float(), get_box_tensor(gt_bboxes).float()
        offsets = (labels - anchors) / edge_sides(anchors)
        return (offsets - offsets.new_tensor(self.means)) / offsets.new_tensor(self.stds)

    def decode(
        self, bboxes: Tensor, pred_bboxes: Tensor, max_shape: Sequence[int] | None = None
    ) -> Tensor:
        """``(N, 4)`` anchors and ``(N, 4k)`` offsets to ``(N, 4k)`` xyxy boxes.

        ``max_shape`` is the image's ``(height, width)``.
        """
        anchors = get_box_tensor(bboxes).unsqueeze(-2)
        offsets = pred_bboxes.unflatten(-1, (pred_bboxes.shape[-1] // 4, 4))
        offsets = offsets * anchors.new_tensor(self.stds) + anchors.new_tensor(self.means)
        boxes = anchors + offsets * edge_sides(anchors)
        # Edges that move by themselves can cross.
        start, end = boxes[..., :2], boxes[..., 2:]
        boxes = torch.cat([torch.minimum(start, end), torch.maximum(start, end)], dim=-1)
        if self.clip_border and max_shape is not None:
            boxes = clip_to_image(boxes, max_shape)
        return boxes.flatten(-2)


def refuse_other_coder(
    head: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object
) -> None:
    """A head's load hook: raise if its weights were trained with the other kind of coder."""
    if not any(key.startswith(prefix) for key in state_dict):
        return
    stored = f'{prefix}bbox_coder.codes_corners' in state_dict
    if stored != isinstance(getattr(head, 'bbox_coder', None), CornerBBoxCoder):
        trained_with = 'CornerBBoxCoder' if stored else 'a centre-size coder (DeltaXYWHBBoxCoder)'
        raise InputError(
            f'The checkpoint was trained with {trained_with}, and would give wrong boxes under '
            f"this config's {prefix}bbox_coder. Set bbox_coder to the checkpoint's."
        )
