_base_ = 'mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py'
custom_imports = dict(imports=['mmdet_uncertainty'])

# The paper's exact loss, and its single variance layer.
loss = dict(type='KLLoss', objective='paper', kl_weight=1.0, hidden_channels=0)
model = dict(roi_head=dict(bbox_head=dict(loss_bbox=loss)))

# The authors start from a trained detector (set `load_from`). From ImageNet weights, the loss's
# gradient is at first many times the stock loss's.
optim_wrapper = dict(clip_grad=dict(max_norm=35))
val_evaluator = dict(type='CocoMetricWithStds')
test_evaluator = val_evaluator
visualizer = dict(type='UncertaintyVisualizer')
