# MMDetection's FCOS head with its own defaults, on the backbone and data of quickstart/unitbox.
_base_ = '../../../configs/quickstart/unitbox.py'

model = dict(
    type='FCOS',
    bbox_head=dict(
        _delete_=True,
        type='FCOSHead',
        num_classes=1,
        in_channels=96,
        feat_channels=96,
        stacked_convs=2,
        strides=(8, 16),
        regress_ranges=((-1, 48), (48, 1e8)),
        loss_bbox=dict(type='KLLoss'),  # beside FCOS's own loss: the detector trains as stock
    ),
    test_cfg=dict(
        _delete_=True,
        nms_pre=3000,
        min_bbox_size=0,
        score_thr=0.05,
        nms=dict(type='VarVotingNMS'),
        max_per_img=300,
    ),
)
