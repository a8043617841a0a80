# Faces in a COCO-format folder, trained on small crops around them.
_base_ = 'short_run.py'

metainfo = dict(classes=('face',))
train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations'),
    dict(type='CropAroundObject', size=192, zoom=(0.7, 1.9), min_size=18),
    dict(type='RandomFlip', prob=0.5),
    dict(type='PackDetInputs'),
]
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='CappedZoom', scale_factor=1.25, max_side=4096),
    dict(type='PackDetInputs'),
]
train_dataloader = dict(dataset=dict(metainfo=metainfo, pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(metainfo=metainfo, pipeline=test_pipeline))
test_dataloader = val_dataloader
