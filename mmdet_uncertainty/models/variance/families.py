"""Which heads ``KLLoss`` and ``IoULoss`` can serve, and how."""

import dataclasses

from mmdet.models import dense_heads as dense
from mmdet.models import roi_heads
from mmdet.models.roi_heads import bbox_heads
from mmengine.logging import print_log
from mmengine.model import BaseModule
from torch import nn

from ...errors import InputError
from ..losses import IoULoss, KLLoss
from ..mixin import mix_in
from ..unitbox import UnitBoxHead
from .dense import DenseVariance
from .dense_families import (
    AssignedVariance,
    FCOSVariance,
    GFLDistributions,
    GFLVariance,
    UnitBoxVariance,
    VFNetVariance,
    YOLOXVariance,
)
from .detr import DETRVariance
from .head import VarianceHead
from .roi import RoIVariance
from .ssd import SSDHeadWithLoss


@dataclasses.dataclass(frozen=True)
class Family:
    adapter: type[VarianceHead]
    box_layer: str
    box_loss: str


_FAMILIES: dict[type, Family] = {}


def register_head(
    head: type,
    box_layer: str,
    box_loss: str = 'GIoULoss',
    adapter: type[VarianceHead] = DenseVariance,
) -> None:
    """Let ``KLLoss`` serve a head of your own. Subclasses of a served head need no call.

    Args:
        head: the head's class.
        box_layer: its attribute that holds the layer which predicts boxes, or a list of such
            layers with one for each level.
        box_loss: the type of the head's usual box loss.
        adapter: the mixin for its family.
    """
    _FAMILIES[head] = Family(adapter, box_layer, box_loss)


for _head in (
    bbox_heads.BBoxHead,
    bbox_heads.ConvFCBBoxHead,
    bbox_heads.DoubleConvFCBBoxHead,
    bbox_heads.SCNetBBoxHead,
    bbox_heads.Shared2FCBBoxHead,
    bbox_heads.Shared4Conv1FCBBoxHead,
):
    register_head(_head, 'fc_reg', 'L1Loss', RoIVariance)
register_head(dense.AnchorHead, 'conv_reg', 'SmoothL1Loss', AssignedVariance)
register_head(dense.RetinaHead, 'retina_reg', 'L1Loss', AssignedVariance)
register_head(dense.RetinaSepBNHead, 'retina_reg', 'L1Loss', AssignedVariance)
register_head(dense.ATSSHead, 'atss_reg', 'GIoULoss', AssignedVariance)
register_head(dense.FCOSHead, 'conv_reg', 'mmdet.IoULoss', FCOSVariance)
register_head(dense.GFLHead, 'gfl_reg', 'GIoULoss', GFLVariance)
register_head(dense.RTMDetHead, 'rtm_reg', 'GIoULoss', AssignedVariance)
register_head(dense.RTMDetSepBNHead, 'rtm_reg', 'GIoULoss', AssignedVariance)
register_head(dense.YOLOXHead, 'multi_level_conv_reg', 'mmdet.IoULoss', YOLOXVariance)
register_head(dense.VFNetHead, 'vfnet_reg_refine', 'GIoULoss', VFNetVariance)
register_head(dense.AutoAssignHead, 'conv_reg')
register_head(dense.CenterNetUpdateHead, 'conv_reg')
register_head(dense.DDODHead, 'atss_reg')
register_head(dense.FoveaHead, 'conv_reg', 'SmoothL1Loss')
register_head(dense.FreeAnchorRetinaHead, 'retina_reg', 'SmoothL1Loss')
register_head(dense.FSAFHead, 'retina_reg', 'mmdet.IoULoss')
register_head(dense.NASFCOSHead, 'conv_reg', 'mmdet.IoULoss', FCOSVariance)
register_head(dense.PISARetinaHead, 'retina_reg', 'SmoothL1Loss')
register_head(dense.YOLOFHead, 'bbox_pred')
for _head in (
    dense.ConditionalDETRHead,
    dense.DABDETRHead,
    dense.DeformableDETRHead,
    dense.DETRHead,
    dense.DINOHead,
):
    register_head(_head, '', 'L1Loss', DETRVariance)
register_head(SSDHeadWithLoss, 'reg_convs', 'SmoothL1Loss')
register_head(UnitBoxHead, 'box_conv', 'mmdet_uncertainty.IoULoss', UnitBoxVariance)

# These move the boxes after the box head, or reach into its loss.
_REFUSED_ROI_HEADS = (roi_heads.GridRoIHead, roi_heads.DynamicRoIHead, roi_heads.TridentRoIHead)
# These hand their loss something other than corners, whatever `reg_decoded_bbox` says.
_NEVER_DECODE = (
    dense.DETRHead,
    dense.FoveaHead,
    dense.FreeAnchorRetinaHead,
    dense.PISARetinaHead,
    dense.SSDHead,
    bbox_heads.DIIHead,
    bbox_heads.MultiInstanceBBoxHead,
)


def _family_of(head: nn.Module) -> Family | None:
    """A user's subclass inherits support. MMDetection's own differ too much to be assumed."""
    for ancestor in type(head).__mro__:
        if ancestor in _FAMILIES or ancestor.__module__.startswith('mmdet.'):
            return _FAMILIES.get(ancestor)
    return None


def _usual_box_loss(head: nn.Module, family: Family) -> dict[str, str]:
    """Where a family's stock configs differ, the head's other settings tell them apart."""
    decodes_deltas = 'L1' in family.box_loss and getattr(head, 'reg_decoded_bbox', False)
    normalised_fcos = getattr(head, 'norm_on_bbox', False)
    return dict(type='GIoULoss' if decodes_deltas or normalised_fcos else family.box_loss)


def adapt_head(head: BaseModule, attribute: str, loss: KLLoss) -> None:
    """Give ``head`` its family's adapter and settle ``loss``'s defaults, or refuse by name."""
    name = type(head).__name__
    family = _family_of(head)
    if family is None or attribute != 'loss_bbox':
        raise InputError(
            f'KLLoss cannot serve {name}.{attribute}. It goes in loss_bbox of the head that gives '
            'the final boxes; docs/swapping.md lists those heads, and register_head() adds one.'
        )
    untrained = loss.objective == 'distribution' and family.adapter is GFLVariance
    mix_in(head, GFLDistributions if untrained else family.adapter)
    loss.objective = loss.objective or head.objectives[0]
    if loss.objective not in head.objectives:
        raise InputError(f'KLLoss on {name} takes an objective from {head.objectives}.')
    loss.adopt_box_loss(_usual_box_loss(head, family))
    if isinstance(loss.box_loss, IoULoss):
        decode_for_iou_loss(head, attribute)
    if loss.objective in ('paper', 'tempered'):
        loss.kl_weight = head.kl_weight if loss.kl_weight is None else loss.kl_weight
        if isinstance(head, dense.AnchorHead):
            head.reg_decoded_bbox = True
    head.prepare_variance(family.box_layer, loss.hidden_channels)
    beside = f' {type(loss.box_loss).__name__}' if loss.objective == 'beside' else ''
    print_log(f'KLLoss on {name}: objective {loss.objective!r}{beside}', 'current')


def check_roi_head(roi_head: nn.Module) -> None:
    if isinstance(roi_head, _REFUSED_ROI_HEADS):
        raise InputError(f'KLLoss cannot serve {type(roi_head).__name__}. Keep its stock loss.')


def decode_for_iou_loss(head: BaseModule, attribute: str) -> None:
    """Make ``head`` hand its ``IoULoss`` boxes, never deltas."""
    if attribute != 'loss_bbox':
        return
    if isinstance(head, _NEVER_DECODE):
        raise InputError(
            f'{type(head).__name__}.loss_bbox is given deltas, not boxes, so '
            'mmdet_uncertainty.IoULoss cannot go there. Keep its stock loss.'
        )
    if hasattr(head, 'reg_decoded_bbox'):
        head.reg_decoded_bbox = True
