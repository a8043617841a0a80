# Gives a trained, stock Faster R-CNN a variance, and changes none of its weights. Run it with
#   mim train mmdet CONFIG --cfg-options load_from=CHECKPOINT
_base_ = 'mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'
custom_imports = dict(imports=['mmdet_uncertainty'])

model = dict(
    backbone=dict(init_cfg=None),
    roi_head=dict(bbox_head=dict(loss_bbox=dict(type='KLLoss', retrofit=True))),
    test_cfg=dict(rcnn=dict(nms=dict(type='VarVotingNMS'))),
)

train_cfg = dict(_delete_=True, type='IterBasedTrainLoop', max_iters=2000, val_interval=2000)
optim_wrapper = dict(optimizer=dict(_delete_=True, type='AdamW', lr=5e-3, weight_decay=0.05))
param_scheduler = [dict(type='CosineAnnealingLR', eta_min_ratio=0.01, by_epoch=False)]
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=500))
log_processor = dict(by_epoch=False)
val_evaluator = dict(type='CocoMetricWithStds')
test_evaluator = val_evaluator
visualizer = dict(type='UncertaintyVisualizer')
