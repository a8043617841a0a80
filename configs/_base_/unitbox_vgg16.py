# The network of the UnitBox paper, with the two branches sharing conv1 to conv4.
model = dict(
    type='UnitBox',
    data_preprocessor=dict(
        type='DetDataPreprocessor',
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
    ),
    backbone=dict(
        type='VGG16',
        frozen_stages=2,
        init_cfg=dict(type='Pretrained', checkpoint='timm://vgg16.tv_in1k'),
    ),
    bbox_head=dict(
        type='UnitBoxHead',
        num_classes=1,
        min_size=10,
        loss_bbox=dict(type='mmdet_uncertainty.IoULoss', loss_weight=2.0),
    ),
    test_cfg=dict(decoding='ellipse', blob_thr=0.2),
)
