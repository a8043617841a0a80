# The paper's network, losses and decoding, on a schedule that two CPU cores finish.
_base_ = ['../_base_/unitbox_vgg16.py', '../_base_/face_crops.py']

model = dict(
    # conv5 draws boxes of twice the size around the smallest faces, so they count as background.
    bbox_head=dict(background_size=13, size_balance=0.4, loss_bbox=dict(loss_weight=4.0)),
    test_cfg=dict(blob_thr=(0.9, 0.5, 0.1), nms=dict(type='nms', iou_threshold=0.3)),
)

train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations'),
    dict(
        type='CropAroundObject',
        size=160,
        zoom=(0.8, 2.0),
        min_size=18,
        max_size=450,
        turn=15,
        background=0.2,
        min_visible=0.4,
    ),
    dict(type='YOLOXHSVRandomAug'),
    dict(type='Brightness', prob=0.4, min_mag=0.35, max_mag=1.3),
    dict(type='RandomFlip', prob=0.5),
    dict(type='PackDetInputs'),
]
train_dataloader = dict(
    batch_size=4,
    sampler=dict(type='ObjectCountSampler', min_size=12),
    dataset=dict(pipeline=train_pipeline),
)
train_cfg = dict(max_iters=5000)
# The box branch has the most to learn, and conv3 the least.
rates = {f'features.{index}': dict(lr_mult=0.5) for index in (10, 12, 14)}
rates.update({f'features.{index}': dict(lr_mult=2) for index in (24, 26, 28)})
rates.update(confidence_conv=dict(lr_mult=2), box_conv=dict(lr_mult=8))
optim_wrapper = dict(
    optimizer=dict(lr=1e-4, betas=(0.9, 0.98)),
    clip_grad=dict(max_norm=10),
    paramwise_cfg=dict(custom_keys=rates),
)
default_hooks = dict(checkpoint=dict(interval=500))
