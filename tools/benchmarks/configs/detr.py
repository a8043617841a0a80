# MMDetection's DETR, at 480 px so that a CPU can retrofit it.
_base_ = 'mmdet::detr/detr_r50_8xb2-150e_coco.py'

pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='Resize', scale=(800, 480), keep_ratio=True),
    dict(type='PackDetInputs'),
]
test_dataloader = dict(dataset=dict(pipeline=pipeline))
