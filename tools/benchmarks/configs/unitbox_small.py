# The paper's head on a ResNet-18's maps of the same strides, which trains five times as fast.
_base_ = ['../../../configs/_base_/unitbox_vgg16.py', '../../../configs/_base_/face_crops.py']

model = dict(
    backbone=dict(
        _delete_=True,
        type='ResNet',
        depth=18,
        num_stages=3,
        strides=(1, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(1, 2),
        frozen_stages=1,
        norm_eval=False,
        init_cfg=dict(type='Pretrained', checkpoint='timm://resnet18.tv_in1k'),
    ),
    bbox_head=dict(in_channels=(128, 256)),
)
train_dataloader = dict(batch_size=4)
train_cfg = dict(max_iters=400)
default_hooks = dict(checkpoint=dict(interval=100, max_keep_ckpts=-1, save_optimizer=False))
val_cfg = val_dataloader = val_evaluator = None
