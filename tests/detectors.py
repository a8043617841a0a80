"""MMDetection's stock detectors, swapped from a config file as a user would, and made small."""

import copy
import functools
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.structures import InstanceData

LOSS, VOTE = "loss_bbox=dict(type='KLLoss')", "nms=dict(type='VarVotingNMS')"
ROI = f'model = dict(roi_head=dict(bbox_head=dict({LOSS})), test_cfg=dict(rcnn=dict({VOTE})))'
DENSE = f'model = dict(bbox_head=dict({LOSS}), test_cfg=dict({VOTE}))'
DETR = f'model = dict(bbox_head=dict({LOSS}))'
SSD = f"model = dict(bbox_head=dict(type='SSDHeadWithLoss', {LOSS}), test_cfg=dict({VOTE}))"
CASCADE = """model = _base_.model
model.roi_head.bbox_head[-1].loss_bbox.type = 'KLLoss'
model.test_cfg.rcnn.nms.type = 'VarVotingNMS'"""

FAMILIES = dict(
    faster=('faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py', ROI),
    mask=('mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py', ROI),
    cascade=('cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py', CASCADE),
    htc=('htc/htc-without-semantic_r50_fpn_1x_coco.py', CASCADE),
    mask_scoring=('ms_rcnn/ms-rcnn_r50_fpn_1x_coco.py', ROI),
    point_rend=('point_rend/point-rend_r50-caffe_fpn_ms-1x_coco.py', ROI),
    retinanet=('retinanet/retinanet_r50_fpn_1x_coco.py', DENSE),
    ssd=('ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco.py', SSD),
    fcos=('fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py', DENSE),
    fcos_normed=(
        'fcos/fcos_r50_fpn_gn-head-center-normbbox-centeronreg-giou_8xb8-amp-lsj-200e_coco.py',
        DENSE,
    ),
    atss=('atss/atss_r50_fpn_1x_coco.py', DENSE),
    gfl=('gfl/gfl_r50_fpn_1x_coco.py', DENSE),
    rtmdet=('rtmdet/rtmdet_tiny_8xb32-300e_coco.py', DENSE),
    yolox=('yolox/yolox_nano_8xb8-300e_coco.py', DENSE),
    detr=('detr/detr_r50_8xb2-150e_coco.py', DETR),
    deformable_detr=('deformable_detr/deformable-detr_r50_16xb2-50e_coco.py', DETR),
    dino=('dino/dino-4scale_r50_8xb2-12e_coco.py', DETR),
)
SIZE = (128, 160)
_SMALL = dict(
    num_classes=3,
    fc_out_channels=32,
    num_convs=1,
    num_layers=1,
    num_queries=20,
    num=32,
    nms_pre=100,
    max_per_img=10,
    score_thr=1e-5,
    subdivision_steps=1,
)


def _shrink(node):
    if isinstance(node, dict):
        if isinstance(node.get('init_cfg'), dict) and node['init_cfg'].get('type') == 'Pretrained':
            node['init_cfg'] = None
        node.update({key: value for key, value in _SMALL.items() if key in node})
    for child in (
        node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    ):
        _shrink(child)


def shrunk(model):
    model = copy.deepcopy(model)
    _shrink(model)
    model.pop('data_preprocessor', None)
    if model.backbone.type == 'ResNet' and model.get('neck'):
        model.backbone.update(stem_channels=4, base_channels=4)
        model.neck.in_channels = [channels // 16 for channels in model.neck.in_channels]
    return model


@functools.cache
def _read(base, lines):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / 'user.py'
        imports = "custom_imports = dict(imports=['mmdet_uncertainty'])"
        path.write_text(f"_base_ = 'mmdet::{base}'\n{imports}\n{lines}\n")
        return Config.fromfile(path).model


def config(family, swapped=True, votes=True, **loss_options):
    if family == 'unitbox':
        model = Config.fromfile(Path(__file__).parents[1] / 'configs/quickstart/unitbox.py').model
        model.backbone.init_cfg, model.test_cfg.score_thr = None, 0.01
        return model
    base, swap = FAMILIES[family]
    model = shrunk(_read(base, swap if swapped else ''))
    head = model.get('roi_head', model).bbox_head
    (head[-1] if isinstance(head, list) else head).get('loss_bbox', {}).update(loss_options)
    if not votes:
        model.test_cfg = shrunk(_read(base, '')).test_cfg
    return model


def with_edge_head(base):
    """As the docs have it, for any stock config."""
    return shrunk(_read(base, "model = dict(type='WithEdgeHead', detector=_base_.model.type)"))


def build(model_cfg):
    torch.manual_seed(0)
    model = revert_sync_batchnorm(MODELS.build(model_cfg))
    model.init_weights()
    for name, parameter in model.named_parameters():  # these start with no size, or input-blind
        if 'rtm_reg' in name and name.endswith('bias'):
            parameter.data.fill_(2)
        elif 'reg_branches' in name and name.endswith('4.weight'):
            parameter.data.normal_(std=0.05)
    if type(getattr(model, 'bbox_head', None)).__name__ == 'SSDHead':
        model.bbox_head.loss_cls = None  # or MMDetection 3.3 cannot predict with it
    return model


def sample(boxes, labels=None, size=SIZE, scale_factor=(2.0, 1.25)):
    """With unequal scales, and an image that is smaller than its padded input."""
    boxes = torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4)
    shape = (size[0] - 8, size[1] - 4)
    original = (round(shape[0] / scale_factor[1]), round(shape[1] / scale_factor[0]))
    meta = dict(img_shape=shape, ori_shape=original, pad_shape=size, batch_input_shape=size)
    result = DetDataSample(metainfo=dict(meta, scale_factor=scale_factor, img_id=0))
    labels = torch.arange(len(boxes)) % 3 if labels is None else torch.tensor(labels).long()
    result.gt_instances = InstanceData(bboxes=boxes, labels=labels)
    return result


def batch(empty=False):
    images = torch.randn(2, 3, *SIZE, generator=torch.Generator().manual_seed(1))
    boxes = [[10, 12, 70, 80], [60, 40, 150, 110]], [[30, 20, 100, 90]]
    return images, [sample([] if empty else per_image) for per_image in boxes]


def losses(model, images, samples):
    for truth in (s.gt_instances for s in samples if getattr(model, 'with_mask', False)):
        truth.masks = BitmapMasks(
            np.ones((len(truth), *images.shape[2:]), np.uint8), *images.shape[2:]
        )
    return model(images, samples, mode='loss')


def total_loss(model, images, samples):
    return model.parse_losses(losses(model, images, samples))[0]


def predict(model, rescale=True, **options):
    with torch.no_grad():
        return [
            s.pred_instances for s in model.eval().predict(*batch(), rescale=rescale, **options)
        ]


def variance_parameters(model):
    return {name: p for name, p in model.named_parameters() if '.variance.' in name}


def lively(cfg, *steps):
    """With varied scores and σ, and a test pipeline, as ``load_detector`` gives it."""
    cfg.data_preprocessor = dict(
        type='DetDataPreprocessor',
        mean=[99] * 3,
        std=[60] * 3,
        pad_size_divisor=1 if 'decoder' in cfg else 32,
    )
    model = build(cfg)
    for module in model.modules():  # without real statistics, all scores are alike
        module.momentum = 1
    with torch.no_grad():
        images = F.pad((torch.rand(2, 3, 200, 200) * 255 - 99) / 60, (0, 56, 0, 56))
        model(images) if 'decoder' not in cfg and 'roi_head' not in cfg else model.extract_feat(
            images
        )
    model.eval()
    for parameter in variance_parameters(model).values():
        torch.nn.init.normal_(parameter, std=0.1)
    steps = [
        dict(type='LoadImageFromFile'),
        *(steps or [dict(type='Resize', scale_factor=1.0, keep_ratio=True)]),
        dict(type='PackDetInputs', meta_keys=['img_shape', 'ori_shape', 'scale_factor']),
    ]
    model.cfg, model.categories = (
        Config(dict(test_dataloader=dict(dataset=dict(pipeline=steps)))),
        [],
    )
    return model
