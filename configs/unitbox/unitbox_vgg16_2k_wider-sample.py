# The paper's network and losses, on a schedule that two CPU cores finish.
_base_ = ['../_base_/unitbox_vgg16.py', '../_base_/face_crops.py']

train_dataloader = dict(batch_size=4)
train_cfg = dict(max_iters=2000)
optim_wrapper = dict(optimizer=dict(lr=1e-4))
