# The paper's small detector: VGG16's conv5, with no pyramid. Its two fully connected layers start
# from random weights, and RoIAlign stands in for RoIPool.
_base_ = 'faster-rcnn_r50_fpn_kl_soft-nms-vote_1x_coco.py'

model = dict(
    backbone=dict(
        _delete_=True,
        type='VGG16',
        out_indices=(4,),
        frozen_stages=2,
        init_cfg=dict(type='Pretrained', checkpoint='timm://vgg16.tv_in1k'),
    ),
    neck=None,
    rpn_head=dict(
        in_channels=512,
        feat_channels=512,
        anchor_generator=dict(scales=[4, 8, 16, 32], strides=[16]),
    ),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=512, featmap_strides=[16]),
        bbox_head=dict(in_channels=512, fc_out_channels=4096),
    ),
    train_cfg=dict(rpn_proposal=dict(nms_pre=12000, max_per_img=2000)),
    test_cfg=dict(rpn=dict(nms_pre=6000, max_per_img=300)),
)
# VGG has no normalisation, and does not bear ResNet's learning rate.
optim_wrapper = dict(optimizer=dict(lr=0.004))
