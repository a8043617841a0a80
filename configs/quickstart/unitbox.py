# UnitBox beyond the paper, for faces and other small objects: a ConvNeXt with a two-level
# pyramid, dense decoding, and error bars with voting. Images keep their own size, times 1.5,
# up to a longer side of 4,096 px.
_base_ = '../_base_/face_crops.py'

model = dict(
    type='UnitBox',
    data_preprocessor=_base_.data_preprocessor,
    backbone=dict(
        type='TimmBackbone',
        name='convnext_tiny',
        out_indices=(1, 2),
        # The gradients of depthwise convolutions are slow on a CPU.
        frozen=('stem', 'stages_0', 'conv_dw'),
        drop_path_rate=0.1,
        init_cfg=dict(type='Pretrained', checkpoint='timm://convnext_tiny.in12k_ft_in1k'),
    ),
    # No group norm anywhere: its statistics on a crop are not those on a whole photograph.
    neck=dict(
        type='FPN', in_channels=[192, 384], out_channels=96, num_outs=2, norm_cfg=dict(type='BN')
    ),
    bbox_head=dict(
        type='UnitBoxHead',
        num_classes=1,
        in_channels=96,
        feat_channels=96,
        stacked_convs=2,
        strides=(8, 16),
        levels=((0, 0), (1, 1)),
        size_limits=(48,),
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
    dict(type='CropAroundObject', size=192, zoom=(0.8, 2.3), min_size=20, turn=20, background=0.3),
    dict(type='YOLOXHSVRandomAug'),
    dict(type='Brightness', prob=0.4, min_mag=0.3, max_mag=1.3),
    dict(type='RandomFlip', prob=0.5),
    dict(type='PackDetInputs'),
]
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='CappedZoom', scale_factor=1.5, max_side=4096),
    dict(type='PackDetInputs'),
]
train_dataloader = dict(
    batch_size=6,
    sampler=dict(type='ObjectCountSampler', min_size=12),
    dataset=dict(pipeline=train_pipeline),
)
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader
train_cfg = dict(max_iters=3200)
optim_wrapper = dict(
    optimizer=dict(lr=1e-3),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.15))),
)
