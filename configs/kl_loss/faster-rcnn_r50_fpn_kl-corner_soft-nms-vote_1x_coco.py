_base_ = 'faster-rcnn_r50_fpn_kl_soft-nms-vote_1x_coco.py'

# The paper's own box coding. Stock checkpoints regress centre and size, and are refused here.
coder = dict(type='CornerBBoxCoder', target_stds=[0.1, 0.1, 0.1, 0.1])
model = dict(roi_head=dict(bbox_head=dict(bbox_coder=coder)))
