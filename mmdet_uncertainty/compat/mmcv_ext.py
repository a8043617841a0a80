"""``mmcv._ext`` for mmcv-lite: NMS, soft-NMS, RoIAlign, focal loss and deformable attention.

Loaded by path under that name (see ``_mmdet_uncertainty_site``), so imports are absolute. The
signatures are those that ``mmcv.ops`` calls; like mmcv's kernels, they fill output arguments.
"""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import torch
import torchvision
from torch import Tensor

runpy.run_path(str(Path(__file__).with_name('mmengine_mends.py')))


def __getattr__(name: str) -> Callable[..., NoReturn]:
    """``mmcv.ops`` checks at import that every op exists, so a missing one fails when called."""
    if name.startswith('__'):
        raise AttributeError(name)

    def missing(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            f'This model needs the compiled op {name!r}, which mmcv-lite lacks. '
            'Uninstall mmcv-lite and install a compiled mmcv (>=2.0.1,<2.2).'
        )

    return missing


def _with_offset(boxes: Tensor, offset: int) -> Tensor:
    return boxes.float() + boxes.new_tensor([0, 0, offset, offset], dtype=torch.float32)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    return torchvision.ops.nms(_with_offset(boxes, offset), scores.float(), iou_threshold)


def softnms(
    boxes: Tensor, scores: Tensor, dets: Tensor, method: int, offset: int, **options: float
) -> Tensor:
    from mmdet_uncertainty.ops import var_voting_nms

    picked = var_voting_nms(
        _with_offset(boxes, offset),
        scores,
        torch.ones_like(boxes),
        torch.zeros_like(scores, dtype=torch.long),
        method=('hard', 'linear', 'gaussian')[method],
        vote=False,
        **options,  # type: ignore[arg-type]
    )
    dets[: len(picked.keep)] = torch.cat([boxes[picked.keep], picked.scores[:, None]], dim=1)
    return picked.keep


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def roi_align_forward(
    features: Tensor, rois: Tensor, output: Tensor, *argmax: Tensor, **layer: float
) -> None:
    if layer['pool_mode'] != 1:
        __getattr__('roi_align_forward with max pooling')()
    features = _at_least_float32(features)
    output.copy_(
        torchvision.ops.roi_align(
            features,
            rois.to(features.dtype),
            output.shape[2:],
            layer['spatial_scale'],
            layer['sampling_ratio'],
            layer['aligned'],
        )
    )


def roi_align_backward(
    grad: Tensor, rois: Tensor, argmax_y: Tensor, argmax_x: Tensor, result: Tensor, **layer: float
) -> None:
    grad = _at_least_float32(grad)
    result.copy_(
        torch.ops.torchvision._roi_align_backward(
            grad,
            rois.to(grad.dtype),
            layer['spatial_scale'],
            *grad.shape[2:],
            *result.shape,
            layer['sampling_ratio'],
            layer['aligned'],
        )
    )


def _focal_loss(logits: Tensor, labels: Tensor, weight: Tensor, **shape: float) -> Tensor:
    is_class = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)
    logits = _at_least_float32(logits)
    loss = torchvision.ops.sigmoid_focal_loss(logits, is_class.to(logits.dtype), **shape)
    return loss * weight[labels, None] if weight.numel() else loss


def sigmoid_focal_loss_forward(
    logits: Tensor, labels: Tensor, weight: Tensor, output: Tensor, **shape: float
) -> None:
    output.copy_(_focal_loss(logits, labels, weight, **shape))


def sigmoid_focal_loss_backward(
    logits: Tensor, labels: Tensor, weight: Tensor, result: Tensor, **shape: float
) -> None:
    with torch.enable_grad():
        logits = logits.detach().requires_grad_()
        loss = _focal_loss(logits, labels, weight, **shape).sum()
    result.copy_(torch.autograd.grad(loss, logits)[0])


def ms_deform_attn_forward(
    values: Tensor, shapes: Tensor, starts: Tensor, places: Tensor, weights: Tensor, **_: int
) -> Tensor:
    """mmcv has this in plain torch, but on CUDA always asks for the kernel."""
    from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch

    return multi_scale_deformable_attn_pytorch(values, shapes, places, weights)


def ms_deform_attn_backward(
    values: Tensor, shapes: Tensor, starts: Tensor, *tensors: Tensor, **_: int
) -> None:
    places, weights, grad, *results = tensors
    with torch.enable_grad():
        inputs = [tensor.detach().requires_grad_() for tensor in (values, places, weights)]
        output = ms_deform_attn_forward(inputs[0], shapes, starts, *inputs[1:])
    for result, gradient in zip(results, torch.autograd.grad(output, inputs, grad)):
        result.copy_(gradient)
