"""Reads a config, with the user's overrides, and writes one that can move. A config is code."""

import inspect
import re
from collections.abc import Mapping, Sequence

from mmengine.config import Config, DictAction
from mmengine.runner import Runner

from ..config_tree import all_dicts
from ..errors import InputError, reject_unknown
from ..files import PathLike
from ..shipped import find_config

RUN_DIR = '<run>'
"""In a path, stands for the folder that the config will be read from."""
Overrides = Mapping[str, object]
_RUNNER_KEYS = {*inspect.signature(Runner).parameters, 'compile', 'custom_imports', 'tta_model'}
_RUNNER_KEYS |= {'find_unused_parameters', 'model_wrapper_cfg', 'sync_bn', 'tta_pipeline'}
# A part with a `type` refuses unknown keys itself. These are read from parts that have none.
_OPTIONAL_KEYS = {
    'accumulative_counts', 'base_batch_size', 'batch_sampler', 'clip_grad', 'deterministic',
    'drop_last', 'edge_head', 'enable', 'max_norm', 'max_per_img', 'min_bbox_size', 'nms',
    'nms_pre', 'num_workers', 'paramwise_cfg', 'persistent_workers', 'pin_memory', 'score_thr',
    'blob_thr', 'decoding', 'channels', 'type', 'prefetch_factor',
}  # fmt: skip
_COUNT = re.compile(r'max_(iters|epochs|per_img|num)|batch_size|num_\w+|nms_pre|\w*channels|depth')
_ABSENT = object()


def read_config(name: PathLike) -> Config:
    path = find_config(name)
    try:
        # In the pure-Python style, types are classes. As dotted names they read like any others.
        cfg = Config(Config.fromfile(path).to_dict())
    except Exception as error:  # whatever the user's own Python raises
        raise InputError(f'The config {path} does not load: {error}') from None
    for key in ('model', 'test_dataloader'):
        if not cfg.get(key):
            raise InputError(f'{path} has no `{key}`. Give a whole MMDetection config.')
    for node in all_dicts(cfg.model):
        if str(node.get('type')).startswith('mmcv.ops.'):  # these are looked up by bare name
            node.type = node.type.rpartition('.')[2]
    cfg.default_scope = cfg.get('default_scope') or 'mmdet'
    return cfg


def portable_text(cfg: Config) -> str:
    """mmengine fills ``{{fileDirname}}`` in when it reads the file, wherever that is by then."""
    settings = Config({key: value for key, value in cfg.to_dict().items() if key != 'run_dir'})
    return 'run_dir = """{{fileDirname}}"""\n' + settings.pretty_text.replace(
        f"'{RUN_DIR}", "run_dir + '"
    )


def parse_overrides(options: Sequence[str] | Overrides) -> Overrides:
    """``KEY=VALUE`` words, as for ``--cfg-options``."""
    if isinstance(options, Mapping):
        return options
    for option in options:
        if '=' not in option:
            raise InputError(f'--cfg-options takes KEY=VALUE, not {option!r}.')
    pairs = (option.split('=', 1) for option in options)
    return {key: DictAction._parse_iterable(value) for key, value in pairs}


def _value_at(node: object, names: Sequence[str]) -> object:
    for name in names:
        children = dict(zip(map(str, range(len(node))), node)) if isinstance(node, list) else node
        node = children.get(name, _ABSENT) if isinstance(children, Mapping | Config) else _ABSENT
    return node


def _check_type(key: str, old: object, new: object) -> None:
    kinds: tuple[tuple[type | tuple[type, ...], str], ...] = (
        (bool, 'True or False'),
        ((int, float, list, tuple), 'a number or a list'),
        (str, 'text'),
        (dict, 'a dictionary'),
    )
    wanted, given = (
        next((n for kind, n in kinds if isinstance(v, kind)), None) for v in (old, new)
    )
    if _COUNT.fullmatch(key.rpartition('.')[2]) and type(old) is int and type(new) is not int:
        wanted = 'a whole number'
    if wanted and given and wanted != given:
        raise InputError(f'--cfg-options: {key} takes {wanted}, such as {old!r}, not {new!r}.')


def apply_overrides(cfg: Config, overrides: Overrides) -> None:
    for key, value in overrides.items():
        names = key.split('.')
        if names[0] in cfg and names[0] not in _RUNNER_KEYS:
            raise InputError(
                f'--cfg-options: {key} changes nothing, since {names[0]} only served to write the '
                'config. Set the key where it is used, such as in train_dataloader.dataset.'
            )
        for depth, name in enumerate(names):
            parent = _value_at(cfg, names[:depth])
            if isinstance(parent, Config) or isinstance(parent, dict) and 'type' not in parent:
                known = {*parent, *(_OPTIONAL_KEYS if depth else _RUNNER_KEYS)}
                reject_unknown(
                    f'--cfg-options: {".".join(names[:depth]) or "a config"}', [name], known
                )
        _check_type(key, _value_at(cfg, names), value)
        try:
            cfg.merge_from_dict({key: value})
        except (KeyError, TypeError) as error:
            raise InputError(f'--cfg-options: {key} has no place in the config: {error}') from None


def check_overrides_hold(cfg: Config, overrides: Overrides) -> None:
    for key, value in overrides.items():
        if not isinstance(value, dict) and _value_at(cfg, key.split('.')) != value:
            raise InputError(
                f'--cfg-options: {key} changes nothing, since `fit` sets it from the data or from '
                'its own options. Leave it out.'
            )
