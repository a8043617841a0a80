"""Turns any detector's config into that of one run of ``fit``: its model and its data."""

import copy
import math

import numpy as np
from mmengine.config import Config, ConfigDict

from ..config_tree import all_dicts, final_head_cfg, final_test_cfg, innermost, type_name
from ..datasets.depth import range_of
from ..datasets.images import FULL_DEPTH
from ..datasets.labels import own_id
from ..errors import InputError
from ..models.suppression import as_soft_nms, as_voting, names_vote, vote_hook_options
from ..progress import say
from .config import RUN_DIR
from .splits import RunData

_SIZE_KEYS = ('scale', 'scales', 'size', 'crop_size', 'img_scale', 'random_size_range')


def take_off_edge_head(model: ConfigDict) -> ConfigDict:
    """Leave the stock detector, and return the edge head's options."""
    if type_name(model) == 'WithEdgeHead':
        model.type = model.pop('detector')
    model.pop('freeze_detector', None)
    return model.pop('edge_head', None) or ConfigDict()


def with_edge_head(cfg: Config, options: ConfigDict) -> Config:
    """Further training of this config trains the detector too, as that of any run does."""
    cfg, own = copy.deepcopy(cfg), dict(edge_head=options) if options else {}
    cfg.model.update(own, type='WithEdgeHead', detector=cfg.model.type, freeze_detector=False)
    return cfg


def with_kl_loss(cfg: Config, retrofit: bool) -> Config:
    """Give the final head a variance beside the very loss that it has, unless it has one."""
    cfg = copy.deepcopy(cfg)
    if not (head := final_head_cfg(cfg.model)):
        raise InputError("The config's model has no bbox_head to give a variance.")
    if type_name(head) == 'SSDHead':
        head.type = 'SSDHeadWithLoss'
    loss = head.get('loss_bbox') or {}
    if type_name(loss) != 'KLLoss':
        loss = dict(type='KLLoss', objective='beside', **(dict(box_loss=loss) if loss else {}))
    if retrofit and loss.get('objective') != 'distribution':
        loss = dict(loss, objective='beside', retrofit=True)
    head.loss_bbox = loss
    return cfg


def use_suppression(cfg: Config, votes: bool, soft: bool) -> None:
    """Keep the config's own, in ``test_cfg``, which holds in every interface as no hook does."""
    test_cfg, hooks = final_test_cfg(cfg.model), cfg.get('custom_hooks') or ()
    if not test_cfg.get('nms') and soft:
        raise InputError('This detector has no NMS to make soft. Leave out --soft-nms.')
    for options in vote_hook_options(cfg):
        test_cfg.nms = as_voting(test_cfg, **options).nms
    cfg.custom_hooks = [hook for hook in hooks if not names_vote(hook)]
    if votes and test_cfg.get('nms'):
        test_cfg.nms = as_voting(test_cfg).nms
    if soft:
        test_cfg.nms = as_soft_nms(test_cfg)


def raise_cap(model: ConfigDict, data: RunData) -> None:
    """Let an image have as many detections as the labels call for."""
    most = max(np.bincount(p.image_of[~p.crowd], minlength=1).max() for p in vars(data).values())
    test_cfg, wanted = final_test_cfg(model), 50 * math.ceil(1.5 * most / 50)
    if not 0 < test_cfg.get('max_per_img', 0) < 1.25 * most:
        return
    test_cfg.max_per_img = min(wanted, model.get('num_queries', wanted))
    proposals = model.test_cfg.get('rpn') or {}
    for part, key in ((test_cfg, 'nms_pre'), (proposals, 'nms_pre'), (proposals, 'max_per_img')):
        if 0 < part.get(key, 0) < 10 * wanted:
            part[key] = 10 * wanted
    limit = ' Raise num_queries for more.' * (test_cfg.max_per_img < wanted)
    say(f'An image has {most} objects, so max_per_img is now {test_cfg.max_per_img}.{limit}')


def use_image_size(cfg: Config, size: int) -> None:
    """Scale all sizes in the pipelines alike, so that a test image's longer side is ``size``."""
    train, test = (innermost(cfg[f'{s}_dataloader'].dataset).pipeline for s in ('train', 'test'))
    stated = [np.max(step['scale']) for step in test if step.get('scale')]
    if not stated:  # images kept their own size, or a multiple of it
        zoom = math.prod(step.get('scale_factor', 1) for step in test)
        test[:] = [step for step in test if 'scale_factor' not in step]
        for steps, side in ((test, size), (train, round(size / zoom))):
            at = 1 + (steps is train)  # in training, after the labels
            steps.insert(at, ConfigDict(type='Resize', scale=(side, side), keep_ratio=True))
        return

    def scaled(value: object) -> object:
        if isinstance(value, list | tuple):
            return type(value)(map(scaled, value))
        if type(value) is not int:
            return value
        unit = 32 if value % 32 == 0 and value != stated[0] else 1  # networks may need it
        return unit * max(round(value * size / stated[0] / unit), 1)

    parts = [cfg.train_dataloader, cfg.test_dataloader, cfg.model.get('data_preprocessor')]
    for node in {id(node): node for node in all_dicts(parts)}.values():
        node.update({key: scaled(node[key]) for key in _SIZE_KEYS if key in node})
        if 'size' in node and type_name(node) == 'Pad':
            node.size = tuple(32 * math.ceil(side / 32) for side in node.size)


def _use_depth(cfg: Config, data: RunData) -> None:
    """One scaling for all images of more than 8 bits, as a step that every interface runs."""
    deep = [i['extremes'] for part in vars(data).values() for i in part.images if 'extremes' in i]
    pipelines = [n.pipeline for n in all_dicts(list(cfg.values())) if n.get('pipeline')]
    if not deep or any(type_name(step) == 'ToEightBit' for steps in pipelines for step in steps):
        return
    low, high = range_of(list(map(np.array, deep)))
    for steps in pipelines:
        if (
            type_name(steps[0]) == 'LoadImageFromFile'
            and steps[0].get('color_type', 'color') == 'color'
        ):
            load = ConfigDict(steps[0], color_type=FULL_DEPTH, to_float32=False)
            steps[:1] = load, ConfigDict(type='ToEightBit', low=low, high=high)
    say(f'The images have more than 8 bits. Values from {low:g} to {high:g} become 0 to 255.')


def use_data(cfg: Config, data: RunData, image_dirs: dict[str, str]) -> None:
    """Point the config at the run's train.json and val.json, and set its classes."""
    categories = data.train.categories
    ids = [own_id(category) for category in categories]
    metainfo = dict(classes=data.train.class_names, category_ids=ids)
    for node in all_dicts(
        [cfg.model.get(k) for k in ('bbox_head', 'roi_head', 'mask_head', 'train_cfg')]
    ):
        if 'num_classes' in node and 'Semantic' not in type_name(node):
            node.num_classes = len(categories)
    if head := final_head_cfg(cfg.model):
        head.num_classes = len(categories)

    def dataset(name: str, like: ConfigDict) -> ConfigDict:
        paths = dict(
            ann_file=f'{RUN_DIR}/labels/{name}.json', data_prefix=dict(img=image_dirs[name])
        )
        return ConfigDict(type='CocoDataset', metainfo=metainfo, pipeline=like.pipeline, **paths)

    trained_on = innermost(cfg.train_dataloader.dataset)
    replacement = dataset('train', trained_on)
    trained_on.clear()
    trained_on.update(replacement)
    for node in all_dicts(cfg.train_dataloader.dataset):
        if 'datasets' in node:
            node.datasets = node.datasets[:1]
    val = dataset('val', innermost(cfg.test_dataloader.dataset))
    cfg.test_dataloader.dataset = dict(val, test_mode=True)
    _use_depth(cfg, data)
    metrics = ('CocoMetricWithStds', 'UncertaintyMetric')
    cfg.test_evaluator = [dict(type=metric, ann_file=val.ann_file) for metric in metrics]
    if wants_masks(cfg) and all(record.get('segmentation') for record in data.val.annotations):
        cfg.test_evaluator[0].metric = ['bbox', 'segm']
    cfg.val_dataloader, cfg.val_evaluator = copy.deepcopy((cfg.test_dataloader, cfg.test_evaluator))
    cfg.val_cfg, cfg.test_cfg = dict(type='ValLoop'), dict(type='TestLoop')
    cfg.visualizer = dict(cfg.get('visualizer') or {}, type='UncertaintyVisualizer')
    imports = (cfg.get('custom_imports') or {}).get('imports') or []
    imports = [imports] if isinstance(imports, str) else imports
    cfg.custom_imports = dict(imports=list(dict.fromkeys([*imports, 'mmdet_uncertainty'])))
    for key in ('launcher', 'resume', 'work_dir'):  # a config that a Runner dumped has these
        cfg.pop(key, None)


def wants_masks(cfg: Config) -> bool:
    return any(node.get('with_mask') for node in all_dicts(cfg.train_dataloader))
