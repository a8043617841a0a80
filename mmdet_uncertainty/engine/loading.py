"""Opens a user's config and checkpoint. A config is code and is run; a checkpoint never is."""

import copy
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from mmdet.datasets import CocoDataset
from mmdet.registry import DATASETS, MODELS
from mmengine.config import Config, DictAction
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope

from .. import public  # noqa: F401  (a config need not import us)
from ..datasets.labels import Record, read_labels
from ..errors import InputError
from ..files import replacing
from ..models.variance import CALIBRATION_KEY, VoteSettings, switch_voting_on, voting_owners
from ..shipped import find_config

RUN_CONFIG, RUN_MODEL, RUN_METRICS = 'config.py', 'model.pth', 'metrics.json'
COCO_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})


def read_config(name: str | Path, options: Sequence[str] = ()) -> Config:
    """``options`` are ``KEY=VALUE`` overrides, as for ``--cfg-options``."""
    path = find_config(name)
    try:
        cfg = Config.fromfile(path)
    except Exception as error:  # whatever the user's own Python raises
        raise InputError(f'The config {path} does not load: {error}') from None
    for option in options:
        key, equals, value = option.partition('=')
        if not equals:
            raise InputError(f'--cfg-options takes KEY=VALUE, not {option!r}.')
        cfg.merge_from_dict({key: DictAction._parse_iterable(value)})
    if 'model' not in cfg:
        raise InputError(f'{path} has no `model`. Give an MMDetection config.')
    return cfg


def read_checkpoint(path: Path) -> dict[str, Any]:
    """With ``state_dict`` and ``meta``. From torch 2.6 on, one that carries code is refused."""
    if not path.is_file():
        raise InputError(f'There is no checkpoint {path}. Check the path.')
    try:
        # Older torch cannot be told which types are safe, and so could open no mmengine file.
        content = torch.load(path, map_location='cpu', weights_only=torch.__version__ >= '2.6')
    except pickle.UnpicklingError:
        raise InputError(
            f'{path} holds more than weights, or is no checkpoint, and was not run. If you trust '
            'it, save a copy with only its state_dict.'
        ) from None
    except Exception as error:  # torch has a different one for each kind of damage
        raise InputError(f'{path} is damaged ({type(error).__name__}). Get a whole copy.') from None
    weights = content.get('state_dict', content) if isinstance(content, dict) else None
    if not isinstance(weights, dict) or not all(map(torch.is_tensor, weights.values())):
        raise InputError(f'{path} has no state_dict. Give an MMDetection checkpoint.')
    weights = {name.removeprefix('module.'): value for name, value in weights.items()}
    return dict(state_dict=weights, meta=content.get('meta') or {})


def write_checkpoint(path: Path, content: dict[str, Any]) -> None:
    # Through a Python file, so that a full disk is an OSError.
    with replacing(path) as partial, partial.open('wb') as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            raise error.__context__ or error from None


def class_names(cfg: Config, checkpoint: dict[str, Any]) -> list[str]:
    """By label: those that the checkpoint stores, or else those of the config's data set."""
    meta, dataset = checkpoint['meta'], innermost(cfg.test_dataloader.dataset)
    stored = {key.lower(): value for key, value in meta.get('dataset_meta', meta).items()}
    names = stored.get('classes') or dataset.get('metainfo', {}).get('classes')
    return list(names or DATASETS.get(dataset.type).METAINFO['classes'])


def model_files(paths: list[Path]) -> tuple[Path, Path]:
    """``[RUN]`` or ``[CONFIG, CHECKPOINT]`` to the config and the checkpoint."""
    if len(paths) == 2:
        return paths[0], paths[1]
    if len(paths) != 1 or not (paths[0] / RUN_CONFIG).is_file():
        raise InputError(
            f'{paths[0]} is not a run. Give the --work-dir of `fit`, or a config and a checkpoint.'
        )
    if not (paths[0] / RUN_MODEL).is_file():
        raise InputError(f'{paths[0]} is unfinished. Run the same `fit` again; it resumes.')
    return paths[0] / RUN_CONFIG, paths[0] / RUN_MODEL


def innermost(dataset_cfg: Any) -> Any:
    """The data set inside wrappers such as ``RepeatDataset``."""
    while 'dataset' in dataset_cfg or 'datasets' in dataset_cfg:
        dataset_cfg = dataset_cfg.get('dataset') or dataset_cfg['datasets'][0]
    return dataset_cfg


def apply_voting_hook(model: Any, cfg: Config) -> None:
    """Do what ``VarVotingNMS`` in ``custom_hooks`` would do under a Runner."""
    for hook in cfg.get('custom_hooks') or ():
        if VoteSettings.is_named_by(hook):
            options = {k: v for k, v in hook.items() if k not in ('type', 'priority')}
            switch_voting_on(model, **options)


def load_weights(model: Any, weights: dict[str, Any], source: Path) -> None:
    """Load all of the detector, or say how the two differ. The variance may be missing."""
    own = model.state_dict()
    for name, value in own.items():
        if '.variance.' in name or name.endswith(('num_batches_tracked', 'codes_corners')):
            continue
        if name not in weights:
            raise InputError(f'{source} has no {name}. Use the config that it was trained with.')
        if weights[name].shape != value.shape:
            raise InputError(
                f'{name} has shape {tuple(weights[name].shape)} in {source}, and '
                f"{tuple(value.shape)} in the config. Set num_classes to the checkpoint's number "
                'of classes, or use the config that it was trained with.'
            )
    model.load_state_dict(weights, strict=False)


def _categories(cfg: Config, checkpoint: dict[str, Any]) -> list[Record]:
    """Each label's name, and its id in the data set."""
    dataset = innermost(cfg.test_dataloader.dataset)
    names = class_names(cfg, checkpoint)
    ids = checkpoint['meta'].get('dataset_meta', {}).get('category_ids')
    label_file = Path(dataset.get('data_root') or '') / dataset.get('ann_file', '')
    if not ids and label_file.suffix == '.json' and label_file.is_file():
        by_name = {c['name']: c['id'] for c in read_labels(label_file).categories}
        ids = [by_name[name] for name in names] if by_name.keys() >= set(names) else None
    if not ids and names == list(CocoDataset.METAINFO['classes']):
        ids = COCO_IDS
    return [dict(id=id_, name=name) for id_, name in zip(ids or range(1, len(names) + 1), names)]


def load_detector(
    config: Path, checkpoint: Path, device: str | None = None, calibrated: bool = True
) -> Any:
    """A detector ready for ``inference_detector``, with ``categories`` by label."""
    cfg, content = read_config(config), read_checkpoint(checkpoint)
    if not calibrated:
        content['state_dict'].pop(CALIBRATION_KEY, None)
    init_default_scope(cfg.get('default_scope') or 'mmdet')
    model = revert_sync_batchnorm(MODELS.build(copy.deepcopy(cfg.model)))
    load_weights(model, content['state_dict'], checkpoint)
    apply_voting_hook(model, cfg)
    if not voting_owners(model):
        raise InputError(f'{config} describes a model with no box head. Give a detector.')
    model.cfg, model.categories = cfg, _categories(cfg, content)
    model.dataset_meta = dict(classes=[category['name'] for category in model.categories])
    try:
        return model.to(device or ('cuda' if torch.cuda.is_available() else 'cpu')).eval()
    except (AssertionError, RuntimeError) as error:
        raise InputError(f'The device {device!r} cannot be used: {error} Try cpu.') from None
