"""Turns any detector's config into that of one run of ``fit``."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmengine.config import Config, ConfigDict

from ..datasets.folder import LabelledImages
from ..errors import InputError
from ..models.variance.vote import VoteSettings
from .loading import innermost

_RETROFIT_STEPS = (100, 300)  # a third of a short schedule's steps, within these


def all_dicts(node: Any) -> Iterator[Any]:
    if isinstance(node, dict):
        yield node
    for child in (
        node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    ):
        yield from all_dicts(child)


def final_head_cfg(model: Any) -> Any:
    head = (model.get('roi_head') or model).get('bbox_head')
    if not head:
        raise InputError(
            "The config's model has no bbox_head to give a variance. Use another detector."
        )
    return head[-1] if isinstance(head, list) else head


def final_test_cfg(model: Any) -> Any:
    test_cfg = model.setdefault('test_cfg', ConfigDict())
    return test_cfg.get('rcnn', test_cfg)


def swap_in_kl_loss(model: Any, retrofit: bool = False) -> None:
    """Give the final head a variance beside the very loss that it has, unless it has one."""
    head = final_head_cfg(model)
    if head.type == 'SSDHead':
        head.type = 'SSDHeadWithLoss'
    loss = head.get('loss_bbox') or {}
    if loss.get('type') != 'KLLoss':
        loss = dict(type='KLLoss', objective='beside', **(dict(box_loss=loss) if loss else {}))
    if retrofit and loss.get('objective') != 'distribution':
        loss = dict(loss, objective='beside', retrofit=True)
    head.loss_bbox = loss


def save_vote(cfg: Config, settings: VoteSettings) -> None:
    """Write ``settings`` into ``test_cfg``, which holds in every interface, in place of a hook."""
    final_test_cfg(cfg.model).nms = dict(type='VarVotingNMS', **vars(settings))
    hooks = cfg.get('custom_hooks') or ()
    cfg.custom_hooks = [hook for hook in hooks if not VoteSettings.is_named_by(hook)]


def use_data(cfg: Config, train: LabelledImages, val: LabelledImages, label_dir: Path) -> None:
    """Point the config at ``label_dir``'s train.json and val.json, and set its classes."""
    categories = train.labels.categories
    metainfo = dict(classes=train.labels.class_names, category_ids=[c['id'] for c in categories])
    for part in (cfg.model.get('bbox_head'), cfg.model.get('roi_head')):
        for node in all_dicts(part):
            if 'num_classes' in node and 'Semantic' not in str(node.get('type')):
                node.num_classes = len(categories)
    final_head_cfg(cfg.model).num_classes = len(categories)

    def dataset(data: LabelledImages, name: str, pipeline: Any) -> ConfigDict:
        paths = dict(ann_file=str(label_dir / name), data_prefix=dict(img=str(data.image_dir)))
        return ConfigDict(type='CocoDataset', metainfo=metainfo, pipeline=pipeline, **paths)

    trained_on = innermost(cfg.train_dataloader.dataset)
    replacement = dataset(train, 'train.json', trained_on.pipeline)
    trained_on.clear()
    trained_on.update(replacement)
    for node in all_dicts(cfg.train_dataloader.dataset):
        if 'datasets' in node:
            node.datasets = node.datasets[:1]
    pipeline = innermost(cfg.test_dataloader.dataset).pipeline
    cfg.test_dataloader.dataset = dict(dataset(val, 'val.json', pipeline), test_mode=True)
    cfg.test_evaluator = [
        dict(type=metric, ann_file=str(label_dir / 'val.json'))
        for metric in ('CocoMetricWithStds', 'UncertaintyMetric')
    ]
    cfg.val_dataloader, cfg.val_evaluator = copy.deepcopy((cfg.test_dataloader, cfg.test_evaluator))
    cfg.val_cfg, cfg.test_cfg = dict(type='ValLoop'), dict(type='TestLoop')
    cfg.visualizer = dict(cfg.get('visualizer') or {}, type='UncertaintyVisualizer')
    imports = (cfg.get('custom_imports') or {}).get('imports') or []
    imports = [imports] if isinstance(imports, str) else imports
    cfg.custom_imports = dict(imports=list(dict.fromkeys([*imports, 'mmdet_uncertainty'])))


def use_retrofit_schedule(cfg: Config, checkpoint: Path) -> None:
    """A short run on images as the detector sees them at test time, and mirrored."""
    steps = [s for s in cfg.test_dataloader.dataset.pipeline if s.type != 'LoadAnnotations']
    pipeline = [steps[0], dict(type='LoadAnnotations'), dict(type='RandomFlip', prob=0.5)]
    pipeline += [*steps[1:-1], dict(type='PackDetInputs')]
    cfg.train_dataloader = dict(
        batch_size=2,
        num_workers=0,
        sampler=dict(type='InfiniteSampler', shuffle=True),
        dataset=dict(innermost(cfg.train_dataloader.dataset), pipeline=pipeline),
    )
    fewest, most = _RETROFIT_STEPS
    count = min(max(cfg.train_cfg.get('max_iters', 3 * most) // 3, fewest), most)
    cfg.train_cfg = dict(type='IterBasedTrainLoop', max_iters=count)
    cfg.optim_wrapper = dict(optimizer=dict(type='AdamW', lr=5e-3, weight_decay=0.05))
    cfg.param_scheduler = [dict(type='CosineAnnealingLR', eta_min_ratio=0.01, by_epoch=False)]
    cfg.log_processor = dict(by_epoch=False)
    # An average of equal weights is not equal to them bit for bit, and a schedule's hooks are moot.
    hooks = cfg.get('custom_hooks') or ()
    cfg.custom_hooks = [hook for hook in hooks if VoteSettings.is_named_by(hook)]
    cfg.load_from = str(checkpoint.resolve())
    for node in all_dicts(cfg.model):
        if isinstance(node.get('init_cfg'), dict) and node.init_cfg.get('type') == 'Pretrained':
            node.init_cfg = None


def set_iterations(cfg: Config, iterations: int) -> None:
    """Stretch the learning rate's schedule over this many steps."""
    by_epoch = 'max_epochs' in cfg.train_cfg
    if by_epoch or any('milestones' in scheduler for scheduler in cfg.param_scheduler):
        warm_up = dict(type='LinearLR', start_factor=1e-3, end=min(500, max(iterations // 10, 2)))
        cosine = dict(type='CosineAnnealingLR', eta_min_ratio=0.01)
        cfg.param_scheduler = [dict(part, by_epoch=False) for part in (warm_up, cosine)]
    cfg.train_cfg = dict(type='IterBasedTrainLoop', max_iters=iterations, val_interval=iterations)
    if by_epoch or cfg.train_dataloader.sampler.type == 'DefaultSampler':  # these run out
        cfg.train_dataloader.sampler = dict(type='InfiniteSampler', shuffle=True)
    cfg.log_processor = dict(cfg.get('log_processor') or {}, by_epoch=False)
