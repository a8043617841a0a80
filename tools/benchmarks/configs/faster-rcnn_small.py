# quickstart/faster-rcnn on smaller images, so that many seeds fit on a CPU.
_base_ = '../../../configs/quickstart/faster-rcnn.py'

model = dict(
    train_cfg=dict(rcnn=dict(sampler=dict(num=96))), test_cfg=dict(rpn=dict(max_per_img=300))
)
load, pack = dict(type='LoadImageFromFile'), dict(type='PackDetInputs')
train_pipeline = [
    load,
    dict(type='LoadAnnotations'),
    dict(type='RandomResize', scale=(320, 320), ratio_range=(0.85, 1.15), keep_ratio=True),
    dict(type='RandomCrop', crop_size=(288, 224), allow_negative_crop=True),
    dict(type='RandomFlip', prob=0.75, direction=['horizontal', 'vertical', 'diagonal']),
    pack,
]
test_pipeline = [load, dict(type='Resize', scale=(320, 320), keep_ratio=True), pack]
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader
train_cfg = dict(max_iters=400)
