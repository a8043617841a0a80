# UnitBox beyond the paper, for faces and other small objects: a ResNet-18 with a two-level
# pyramid, dense decoding, and error bars with voting. Images keep their own size, times 1.5,
# up to a longer side of 4,096 px.
_base_ = '../_base_/face_crops.py'

model = dict(
    type='UnitBox',
    data_preprocessor=_base_.data_preprocessor,
    backbone=dict(
        type='ResNet',
        depth=18,
        num_stages=3,
        strides=(1, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(1, 2),
        frozen_stages=0,
        norm_eval=False,
        init_cfg=dict(type='Pretrained', checkpoint='timm://resnet18.tv_in1k'),
    ),
    # No group norm anywhere: its statistics on a crop are not those on a whole photograph.
    neck=dict(
        type='FPN', in_channels=[128, 256], out_channels=96, num_outs=2, norm_cfg=dict(type='BN')
    ),
    bbox_head=dict(
        type='UnitBoxHead',
        num_classes=1,
        in_channels=96,
        feat_channels=96,
        stacked_convs=2,
        strides=(8, 16),
        levels=((0, 0), (1, 1)),
        size_limits=(56,),
        pyramid=(2, 4, 8),
        per_pixel=False,
        quality_aware=True,
        min_size=10,
        loss_bbox=dict(type='KLLoss', loss_weight=2.0),
    ),
    test_cfg=dict(
        decoding='dense',
        nms_pre=3000,
        nms=dict(type='VarVotingNMS'),
    ),
)

train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations'),
    dict(type='CropAroundObject', size=224, zoom=(0.7, 2.2), min_size=20, background=0.25),
    dict(type='YOLOXHSVRandomAug'),
    dict(type='RandomFlip', prob=0.5),
    dict(type='PackDetInputs'),
]
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='CappedZoom', scale_factor=1.5, max_side=4096),
    dict(type='PackDetInputs'),
]
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader
train_cfg = dict(max_iters=3000)
optim_wrapper = dict(optimizer=dict(lr=5e-4))
