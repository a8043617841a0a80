# `fit` without DATA: a narrow network from scratch on the generated set. Needs no download.
_base_ = 'gfl.py'

model = dict(
    backbone=dict(stem_channels=16, base_channels=16, frozen_stages=-1, init_cfg=None),
    neck=dict(in_channels=[32, 64, 128], out_channels=32, num_outs=3, add_extra_convs=False),
    bbox_head=dict(
        num_classes=2,
        in_channels=32,
        feat_channels=32,
        reg_max=8,
        anchor_generator=dict(strides=[8, 16, 32]),
        # From scratch, the features tell a faded edge from a sharp one only if σ trains them too.
        loss_bbox=dict(objective='paper', kl_weight=0.2),
    ),
)

load, resize = (
    dict(type='LoadImageFromFile'),
    dict(type='Resize', scale=(160, 160), keep_ratio=True),
)
flip = dict(type='RandomFlip', prob=0.75, direction=['horizontal', 'vertical', 'diagonal'])
pack = dict(type='PackDetInputs')
train_dataloader = dict(
    batch_size=8, dataset=dict(pipeline=[load, dict(type='LoadAnnotations'), resize, flip, pack])
)
val_dataloader = dict(dataset=dict(pipeline=[load, resize, pack]))
test_dataloader = val_dataloader
train_cfg = dict(max_iters=1600)
optim_wrapper = dict(optimizer=dict(lr=4e-3))
