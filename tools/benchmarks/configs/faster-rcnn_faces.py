# quickstart/faster-rcnn on crops around faces.
_base_ = '../../../configs/quickstart/faster-rcnn.py'

model = dict(
    rpn_head=dict(anchor_generator=dict(scales=[2, 3.5], ratios=[1.3])),
    train_cfg=dict(rcnn=dict(sampler=dict(num=64))),
)
load, pack = dict(type='LoadImageFromFile'), dict(type='PackDetInputs')
crop = dict(type='CropAroundObject', size=224, zoom=(0.6, 1.6), min_size=16, background=0.25)
train_pipeline = [load, dict(type='LoadAnnotations'), crop, dict(type='RandomFlip', prob=0.5), pack]
test_pipeline = [load, dict(type='Resize', scale_factor=1.0, keep_ratio=True), pack]
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader
train_cfg = dict(max_iters=500)
