"""Builds a detector from a config and a checkpoint, and knows its classes and what it has seen."""

import copy
import dataclasses
import os
import re
from pathlib import Path

import torch
from mmdet.datasets import CocoDataset
from mmdet.models import BaseDetector
from mmdet.registry import DATASETS, MODELS
from mmengine.config import Config, ConfigDict
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope

from ..calibration import at_level
from ..config_tree import innermost
from ..datasets.formats.coco import read_coco
from ..datasets.identity import marks_of_copies
from ..datasets.labels import Labels
from ..datasets.records import class_name
from ..errors import InputError, check_range
from ..files import PathLike, Record
from ..models.box_stage import box_stage, switch_voting_on
from ..models.detector import CALIBRATION_KEY
from ..models.guards import LoadReport
from ..models.suppression import vote_hook_options
from ..ops.calibration import fingerprint
from .checkpoints import Checkpoint, read_checkpoint
from .config import read_config
from .folder import model_files

COCO_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})


def choose_device(name: str | torch.device | None) -> torch.device:
    """By default CUDA if it is there, with one GPU for each process, and otherwise the CPU."""
    own = 'cuda' if torch.cuda.is_available() else 'cpu'
    try:
        device = torch.device(name or own)
        if device.type == 'cuda' and device.index is None:
            device = torch.device('cuda', int(os.environ.get('LOCAL_RANK', 0)))
        torch.zeros(1, device=device).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise InputError(
            f'The device {name!r} cannot be used: {str(error)[:200]} Try cpu.'
        ) from None
    return device


def _labels_of(dataloader: ConfigDict | None) -> Labels | None:
    """Those of a COCO-format data set, if its file is still there."""
    dataset = innermost(dataloader['dataset']) if dataloader else {}
    root = Path(dataset.get('data_root') or '')
    file = root / dataset.get('ann_file', '')
    if file.suffix != '.json' or not file.is_file():
        return None
    image_dir = root / (dataset.get('data_prefix') or {}).get('img', '')
    return dataclasses.replace(read_coco(file), image_dir=image_dir)


def class_names(cfg: Config, checkpoint: Checkpoint) -> list[str]:
    """By label: those that the checkpoint stores, or else those of the config's data set."""
    dataset = innermost(cfg.test_dataloader.dataset)
    stated = Checkpoint({}, dataset.get('metainfo') or {}).classes
    usual = list(getattr(DATASETS.get(dataset.type), 'METAINFO', {}).get('classes') or ())
    names = checkpoint.classes or stated or usual
    if not names:
        raise InputError(
            f'{checkpoint.source} names no classes. Add metainfo to the test data set.'
        )
    # MMDetection 2 wrote `traffic_light` for `traffic light`.
    spellings = [re.sub('[ _]', '', ','.join(each)) for each in (names, stated or usual)]
    respelled = spellings[0] == spellings[1] and not checkpoint.category_ids
    return list(map(class_name, (stated or usual) if respelled else names))


def _categories(cfg: Config, checkpoint: Checkpoint) -> list[Record]:
    """Each label's name, and its id in the data set or ``None``."""
    names, ids = class_names(cfg, checkpoint), checkpoint.category_ids
    if ids:
        return [dict(id=number, name=name) for number, name in zip(ids, names)]
    known: Record = (
        dict(zip(names, COCO_IDS)) if names == [*CocoDataset.METAINFO['classes']] else {}
    )
    if labels := _labels_of(cfg.test_dataloader):
        known = {c['name']: c['id'] for c in labels.categories if not c.get('no_id')}
    known = known or {name: number for number, name in enumerate(names, 1)}
    return [dict(id=known.get(name), name=name) for name in names]


def trained_on(cfg: Config, checkpoint: Checkpoint, among: Labels) -> set[str]:
    """Marks of the model's training images. Where it stores none, its config may name them."""
    if (marks := checkpoint.marks('trained_on')) is not None:
        return marks
    labels = _labels_of(cfg.get('train_dataloader'))
    return marks_of_copies(labels, among) if labels else set()


def build_detector(cfg: Config) -> BaseDetector:
    """On the CPU, with no weights, and voting if a hook would make it vote under a Runner."""
    init_default_scope(cfg.default_scope)
    cfg = copy.deepcopy(cfg)  # detectors write into their config, here as under a Runner
    try:
        model = revert_sync_batchnorm(MODELS.build(cfg.model))
    except (AssertionError, ImportError, KeyError, TypeError) as error:
        raise InputError(f"The config's model does not build: {error}") from None
    if not box_stage(model):
        raise InputError(f'{type(model).__name__} has no box head. Give a detector of boxes.')
    for options in vote_hook_options(cfg):
        switch_voting_on(model, **options)
    model.cfg = cfg
    return model


def detector_from(cfg: Config, checkpoint: Checkpoint, device: torch.device) -> BaseDetector:
    """Ready for ``inference_detector``, with ``categories`` by label."""
    model = build_detector(cfg)
    LoadReport.of(model, checkpoint.weights).check(checkpoint.source)
    try:
        missing, surplus = model.load_state_dict(checkpoint.weights, strict=False)
    except RuntimeError as error:
        raise InputError(f'{checkpoint.source} does not fit the config: {error}') from None
    LoadReport(None, '', missing, surplus).check(checkpoint.source)
    model.categories = _categories(cfg, checkpoint)
    model.dataset_meta = dict(classes=[category['name'] for category in model.categories])
    return model.to(device).eval()


def load_detector(
    run: PathLike,
    checkpoint: PathLike | None = None,
    device: str | torch.device | None = None,
    calibrated: bool = True,
    level: float | None = None,
) -> BaseDetector:
    """From a run, or from a config and a checkpoint. ``level`` replaces its calibration's."""
    check_range('--level', level, 0.01, 0.9999)
    config, source = model_files(run, checkpoint)
    cfg, content = read_config(config), read_checkpoint(source)
    if not calibrated:
        content.weights.pop(CALIBRATION_KEY, None)
    model = detector_from(cfg, content, choose_device(device))
    if level and not getattr(model, 'calibration', None):
        raise InputError('--level needs a calibration. Run `mmdet-uncertainty calibrate` first.')
    if level:
        model.calibration = at_level(model.calibration, level)
    return model


def identity_of(model: BaseDetector) -> tuple[object, ...]:
    """All that a loaded model's detections depend on."""
    calibration = getattr(model, 'calibration', None)
    weights = calibration.weights if calibration else fingerprint(model.state_dict())
    return model.cfg.to_dict(), weights, calibration
