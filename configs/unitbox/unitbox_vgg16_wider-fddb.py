# The paper's setting: train on WIDER FACE, test on FDDB, both from their original files.
# Validation is on WIDER FACE's own validation set. The schedule is ours, and has not been run in
# full; the paper trains with SGD on whole images.
_base_ = ['../_base_/unitbox_vgg16.py', '../_base_/face_crops.py']

wider, fddb = _base_.data_root + '/WIDERFace/', _base_.data_root + '/FDDB/'
train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations'),
    dict(type='CropAroundObject', size=512, zoom=(0.4, 1.9), min_size=18),
    dict(type='RandomFlip', prob=0.5),
    dict(type='PackDetInputs'),
]
# The paper does not resize.
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='Resize', scale_factor=1.0, keep_ratio=True),
    dict(type='PackDetInputs'),
]
train_dataloader = dict(
    batch_size=10,
    num_workers=2,
    dataset=dict(
        type='WiderFaceTextDataset',
        data_root=wider,
        ann_file='wider_face_split/wider_face_train_bbx_gt.txt',
        data_prefix=dict(img='WIDER_train/images'),
        pipeline=train_pipeline,
    ),
)
val_dataloader = dict(
    dataset=dict(
        type='WiderFaceTextDataset',
        data_root=wider,
        ann_file='wider_face_split/wider_face_val_bbx_gt.txt',
        data_prefix=dict(img='WIDER_val/images'),
        pipeline=test_pipeline,
    )
)
val_evaluator = dict(
    _delete_=True, type='WiderFaceMetric', ground_truth=wider + 'eval_tools/ground_truth'
)
test_dataloader = dict(
    dataset=dict(
        type='FDDBDataset',
        data_root=fddb,
        ann_file='FDDB-folds',
        data_prefix=dict(img='originalPics'),
        pipeline=test_pipeline,
    )
)
test_evaluator = dict(
    _delete_=True, type='FDDBMetric', folds=fddb + 'FDDB-folds', out_dir='work_dirs/fddb'
)

train_cfg = dict(max_iters=40_000, val_interval=10_000)
optim_wrapper = dict(optimizer=dict(lr=1e-4))
default_hooks = dict(checkpoint=dict(interval=2000))
