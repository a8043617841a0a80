# The branches as two networks that share nothing, which the authors found more accurate.
_base_ = 'unitbox_vgg16_wider-fddb.py'

model = dict(
    backbone=dict(out_indices=(3,)),
    box_backbone=dict(_base_.model.backbone, out_indices=(4,)),
)
