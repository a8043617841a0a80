# MMDetection's DETR, on images of half the usual size so that a CPU can retrofit it.
_base_ = 'mmdet::detr/detr_r50_8xb2-150e_coco.py'

pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='Resize', scale=(667, 400), keep_ratio=True),
    dict(type='PackDetInputs'),
]
test_dataloader = dict(dataset=dict(pipeline=pipeline))
