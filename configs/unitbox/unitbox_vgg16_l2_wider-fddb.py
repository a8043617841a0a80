# The paper's baseline: the squared error of the four distances, in pixels.
_base_ = 'unitbox_vgg16_wider-fddb.py'

model = dict(bbox_head=dict(loss_bbox=dict(type='MSELoss', loss_weight=0.003)))
