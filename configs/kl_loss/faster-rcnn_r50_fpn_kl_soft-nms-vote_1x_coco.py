_base_ = 'faster-rcnn_r50_fpn_kl_1x_coco.py'

model = dict(test_cfg=dict(rcnn=dict(nms=dict(type='VarVotingNMS', method='gaussian'))))
