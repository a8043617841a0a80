"""A copy of a detector that only predicts, and does so sooner. It shares the original's weights."""

import copy
import itertools
import sys
from collections.abc import Iterator

import torch
from mmcv.cnn import Conv2d as MmcvConv2d
from mmcv.cnn import ConvModule
from mmdet.models import BaseDetector, DetectionTransformer, RPNHead
from mmdet.models.backbones.resnet import BasicBlock, Bottleneck, ResNet, ResNetV1d
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from ..ops import cpu_layers, var_voting_nms
from .bfloat16 import channels_last, wrapped_parts

_CONVS = nn.Conv2d, MmcvConv2d


def _conv_then_norm(module: nn.Module) -> Iterator[tuple[str, str]]:
    """The names of children of which we know that the second alone gets the first's output."""
    forward, names = type(module).forward, list(module._modules)
    if forward is nn.Sequential.forward:
        yield from itertools.pairwise(names)
    elif forward is ConvModule.forward and module.order[:2] == ('conv', 'norm'):  # type: ignore[index]
        yield 'conv', str(module.norm_name)
    elif forward in (BasicBlock.forward, Bottleneck.forward, ResNet.forward):
        yield from ((f'conv{n}', getattr(module, f'norm{n}_name', '')) for n in (1, 2, 3))


def _fold_batch_norms(model: BaseDetector) -> None:
    """Into a new convolution each time: RTMDet shares one among several norms."""
    sources = model.edge_head.sources if hasattr(model, 'edge_head') else ()
    watched = [model.backbone.get_submodule(source.module) for source in sources]
    for module in list(model.modules()):
        for first, second in _conv_then_norm(module):
            conv, norm = module._modules.get(first), module._modules.get(second)
            foldable = isinstance(norm, nn.BatchNorm2d) and norm.running_var is not None
            foldable &= type(norm).forward is nn.BatchNorm2d.forward if norm else False
            if foldable and type(conv) in _CONVS and conv not in watched:
                module._modules[first] = fuse_conv_bn_eval(conv, norm)  # type: ignore[arg-type, type-var]
                module._modules[second] = nn.Identity()


def _pack_layers(model: BaseDetector, winograd: bool) -> None:
    mlp = getattr(sys.modules.get('timm.layers'), 'Mlp', None)
    for name, layer in model.named_modules():
        parent = model.get_submodule(name.rpartition('.')[0])
        if type(layer) in _CONVS and layer.padding_mode == 'zeros' and type(layer.padding) is tuple:
            layer.forward = cpu_layers.PackedConv(layer, winograd)  # type: ignore[arg-type]
        elif type(layer) is nn.MaxPool2d and repr(layer) == repr(nn.MaxPool2d(3, 2, 1)):
            pool, after_relu = cpu_layers.halving_max_pool, type(parent) in (ResNet, ResNetV1d)
            layer.forward = cpu_layers.on_bits(pool) if after_relu else pool  # type: ignore[assignment]
        elif type(layer) is nn.ReLU:
            layer.forward = cpu_layers.on_bits(layer.forward)  # type: ignore[assignment]
        elif type(layer) is nn.Linear and min(layer.weight.shape) >= 64:
            gelu = type(parent) is mlp and layer is parent.fc1 and _is_gelu(parent.act)
            layer.forward = cpu_layers.PackedLinear(layer, gelu)  # type: ignore[assignment]
            if gelu:
                parent.act.forward = lambda x: x  # type: ignore[union-attr]


def _is_gelu(layer: object) -> bool:
    return type(layer).__name__ == 'GELU' and getattr(layer, 'approximate', 'none') == 'none'


def _first_picks(
    boxes: Tensor, scores: Tensor, iou_threshold: float, max_num: int
) -> tuple[Tensor, Tensor]:
    """mmcv's ``nms``, but it stops once it has enough."""
    stds, labels = torch.ones_like(boxes), torch.zeros_like(scores, dtype=torch.long)
    keep = var_voting_nms(
        boxes, scores, stds, labels, method='hard', iou_threshold=iou_threshold, min_score=0,
        max_num=max_num,
    ).keep  # fmt: skip
    return torch.cat([boxes[keep], scores[keep, None]], dim=1), keep


def _hasten_proposals(model: BaseDetector) -> None:
    cfg = model.rpn_head.test_cfg if type(getattr(model, 'rpn_head', None)) is RPNHead else None
    if cfg and cfg.get('nms', {}).keys() == {'type', 'iou_threshold'} and cfg.nms.type == 'nms':
        cfg.nms = dict(cfg.nms, type=_first_picks, max_num=cfg.max_per_img)


@torch.no_grad()
def quick_copy(model: BaseDetector, fast: bool, threads: int) -> BaseDetector:
    """``fast`` allows bfloat16. ``threads`` is how many will work on one image.

    On a GPU, where convolutions round to TF32, folding a norm would move boxes by a tenth of a
    pixel, and a transformer magnifies any rounding. So for those, only ``fast`` changes anything.
    """
    device = next(model.parameters()).device
    packs = device.type == 'cpu' and cpu_layers.is_supported()
    if not fast and (not packs or isinstance(model, DetectionTransformer)):
        return model
    kept = [*model.parameters(), *model.buffers()] if packs else []
    kept += [model.cfg, getattr(model, 'calibration', None)]
    quick = copy.deepcopy(model, {id(value): value for value in kept})
    _fold_batch_norms(quick)
    if packs:
        _pack_layers(quick, winograd=threads <= 2)
        _hasten_proposals(quick)
    else:
        channels_last(quick)
    for part, forward in list(wrapped_parts(quick, fast)):
        part.forward = forward  # type: ignore[method-assign]
    return quick
