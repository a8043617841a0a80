"""The package's one piece of magic: how changing a loss's type changes the head around it.

MMDetection hands a loss only ``(pred, target)``, so the head has to grow the variance branch.
torch calls ``on_registration`` whenever any module is assigned to another. When a ``KLLoss`` is
assigned to a head, the head's class becomes a subclass of itself and its family's adapter. The
other cases finish or check that work as the detector is put together. A model that uses nothing of
ours is only looked at.
"""

from mmdet.models import BaseDetector, BaseRoIHead, DetTTAModel
from mmengine.model import BaseAveragedModel
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from .box_stage import check_voting
from .detector import DetectorWithStds
from .losses import IoULoss, KLLoss
from .mixin import mix_in
from .task_modules.corner_coder import CornerBBoxCoder, refuse_other_coder
from .tta import VotingViews
from .unitbox import UnitBoxHead
from .variance import VarianceHead
from .variance.families import adapt_head, check_roi_head, decode_for_iou_loss
from .variance.roi import RoIHeadWithStds, RoIVariance


def on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if parent._modules.get(name) is child:
        return  # converting batch norms assigns every module anew; a trained σ must survive that
    if isinstance(child, KLLoss):
        adapt_head(parent, name, child)
    elif isinstance(child, IoULoss):
        decode_for_iou_loss(parent, name)
    elif isinstance(parent, RoIVariance) and name == 'fc_reg':
        parent.grow_variance(child)
    elif isinstance(parent, BaseRoIHead) and isinstance(child, VarianceHead):
        check_roi_head(parent)
    elif isinstance(parent, DetTTAModel) and isinstance(child, DetectorWithStds):
        mix_in(parent, VotingViews)
    elif isinstance(parent, BaseAveragedModel) and isinstance(child, DetectorWithStds):
        child.saves_calibration = False  # `EMAHook`'s copy never trains, so would never drop it
    elif (
        isinstance(parent, BaseDetector) and name in ('bbox_head', 'roi_head', 'rpn_head') and child
    ):
        if any(isinstance(module, VarianceHead | UnitBoxHead) for module in child.modules()):
            mix_in(parent, DetectorWithStds)
            if isinstance(child, BaseRoIHead):
                mix_in(child, RoIHeadWithStds)
        check_voting(child)
    if isinstance(child, KLLoss | CornerBBoxCoder):
        parent._register_load_state_dict_pre_hook(refuse_other_coder, with_module=True)


register_module_module_registration_hook(on_registration)
