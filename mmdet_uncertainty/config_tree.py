"""Finding one's way in an MMDetection config."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from mmengine.config import ConfigDict

Node: TypeAlias = Mapping[str, Any]
"""A part of a config. Its values are whatever the user wrote."""


def type_name(node: Node) -> str:
    """``Resize``, whether the config has that, ``mmdet.Resize`` or the class itself."""
    named = node.get('type')
    return str(getattr(named, '__name__', named)).rpartition('.')[2]


def all_dicts(node: object) -> Iterator[ConfigDict]:
    """``node`` and each dictionary anywhere inside it."""
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    for child in node if isinstance(node, list | tuple) else ():
        yield from all_dicts(child)


def innermost(dataset: ConfigDict) -> ConfigDict:
    """The data set inside wrappers such as ``RepeatDataset``."""
    while 'dataset' in dataset or 'datasets' in dataset:
        dataset = dataset.get('dataset') or dataset['datasets'][0]
    return dataset


def image_steps(dataloader: ConfigDict) -> list[ConfigDict]:
    """A data loader's pipeline, from loading to packing, for an image that has no labels."""
    steps = innermost(dataloader['dataset'])['pipeline']
    return [step for step in steps if not type_name(step).endswith('Annotations')]


def final_head_cfg(model: ConfigDict) -> ConfigDict | None:
    """The head that gives the final boxes."""
    head = (model.get('roi_head') or model).get('bbox_head')
    return head[-1] if isinstance(head, list) else head


def final_test_cfg(model: ConfigDict) -> ConfigDict:
    """The part of ``test_cfg`` that governs the final boxes."""
    model['test_cfg'] = model.get('test_cfg') or ConfigDict()
    return model['test_cfg'].get('rcnn') or model['test_cfg']
