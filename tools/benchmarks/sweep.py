"""Give every stock config of MMDetection σ, and write the docs' support table.

Each is built with KLLoss or, where that cannot serve, with an edge head. One config for each
distinct detector, head, coder and loss also trains a step and predicts; for an edge head, one for
each backbone too. Run it beside a compiled mmcv, which has the ops that some configs need.
"""

import copy
import functools
import json
import os
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

import common
import mmdet
import numpy as np
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine.config import Config
from mmengine.logging import MMLogger
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData, PixelData

from mmdet_uncertainty import InputError
from mmdet_uncertainty.config_tree import all_dicts, final_head_cfg, final_test_cfg

STOCK = Path(mmdet.__file__).parent / '.mim/configs'
SIZE = (288, 288)
# Few samples, and a threshold at which untrained weights detect something.
QUICK = dict(num=32, max_per_img=20, score_thr=1e-4)
OUTCOMES = ('KLLoss', 'edge head', 'refused', 'stock fails', 'needs a download', 'crashes')


@functools.lru_cache(1)
def stock_config(name: str) -> Config:
    cfg = Config.fromfile(STOCK / name)
    for node in all_dicts(cfg.get('model')):
        for key in ('init_cfg', 'pretrained', 'teacher_ckpt'):
            if key in node and (key != 'init_cfg' or 'Pretrained' in str(node[key])):
                node[key] = None
        node.update({key: value for key, value in QUICK.items() if key in node})
    return cfg


def detector_in(model: Any) -> Any:
    return model.detector if isinstance(model.get('detector'), dict) else model


def build(name: str, way: str | None) -> Any:
    cfg = stock_config(name)
    init_default_scope(cfg.get('default_scope') or 'mmdet')
    detector = detector_in(model := copy.deepcopy(cfg.model))
    if way == 'KLLoss':
        head = final_head_cfg(detector)
        if head.type == 'SSDHead':
            head.update(type='SSDHeadWithLoss', loss_bbox={})
        head.loss_bbox.type = 'KLLoss'
        if 'nms' in (test_cfg := final_test_cfg(detector) if detector.get('test_cfg') else {}):
            test_cfg['nms'].update(type='VarVotingNMS')
    elif way:
        detector.update(type='WithEdgeHead', detector=detector.type)
    return revert_sync_batchnorm(MODELS.build(model))


def step(name: str, way: str | None) -> None:
    torch.manual_seed(0)
    model = build(name, way)
    model.init_weights()
    if way == 'edge head':
        model.load_state_dict(model.state_dict())
    samples = []
    for _ in range(2):
        shapes = dict.fromkeys(('img_shape', 'ori_shape', 'pad_shape', 'batch_input_shape'), SIZE)
        sample = DetDataSample(
            metainfo=dict(shapes, scale_factor=(1.0, 1.0), img_id=0, border=np.zeros(4))
        )
        sample.gt_instances = InstanceData(
            bboxes=torch.tensor([[10.0, 12, 90, 110], [100, 60, 230, 200]]),
            labels=torch.zeros(2, dtype=torch.long),
        )
        if getattr(model, 'with_mask', False):
            sample.gt_instances.masks = BitmapMasks(np.ones((2, *SIZE), np.uint8), *SIZE)
        sample.gt_sem_seg = PixelData(sem_seg=torch.zeros(1, *SIZE, dtype=torch.long))
        if type(model).__name__ == 'FastRCNN':
            sample.proposals = InstanceData(bboxes=sample.gt_instances.bboxes + 3)
        samples.append(sample)
    images = torch.randn(2, 3, *SIZE)
    loss = model.parse_losses(model(images, copy.deepcopy(samples), mode='loss'))[0]
    loss.backward()
    with torch.no_grad():
        found = model.eval()(images[:1], samples[:1], mode='predict')[0]
    if way:
        grads = [
            p.grad for n, p in model.named_parameters() if '.variance.' in n or 'edge_head' in n
        ]
        assert grads and all(grad is not None and grad.isfinite().all() for grad in grads)
        assert 'pred_instances' not in found or found.pred_instances.bbox_stds.isfinite().all()


def attempt(action: Any, name: str, way: str) -> dict[str, str]:
    try:
        action(name, way)
        return dict(outcome=way)
    except InputError as error:
        return dict(outcome='refused', why=str(error))
    except Exception as error:
        ours = repr(error)[:200]
    try:
        action(name, None)
    except Exception as error:
        return dict(outcome='stock fails', why=repr(error)[:200])
    return dict(outcome='crashes', why=ours)


def survey(name: str) -> dict[str, Any]:
    try:
        model = stock_config(name).get('model')
    except Exception as error:
        return dict(outcome='stock fails', why=repr(error)[:200], head='(config does not load)')
    if not model or 'type' not in model:
        return {}  # a piece for other configs to inherit
    detector = detector_in(model)
    head = final_head_cfg(detector) or {}
    title, backbone = (
        head.get('type') or detector.get('type', model.type),
        detector.get('backbone', {}),
    )
    if 'language_model' in model:
        return dict(outcome='needs a download', head=title)
    if not (head or 'rpn_head' in detector):
        return dict(outcome='refused', why='it has no box head', head=title)
    entry = dict(outcome='refused')
    for way in ('KLLoss', 'edge head')[not ('loss_bbox' in head or title == 'SSDHead') :]:
        entry = attempt(build, name, way) if entry['outcome'] == 'refused' else entry
    parts = [
        model,
        detector,
        detector.get('roi_head'),
        head,
        head.get('bbox_coder'),
        head.get('loss_bbox'),
    ]
    parts += [backbone] * (entry['outcome'] == 'edge head')
    kind = ' '.join(str((part or {}).get('type')) for part in parts)
    # The plainest backbone stands for its kind.
    cost = (
        10 * ('ResNet' not in str(backbone.get('type')))
        + len(str(model)) / 1e4
        + backbone.get('depth', 50) / 10
    )
    return dict(entry, head=title, kind=kind, cost=cost)


def main() -> None:
    args = common.parser(__doc__, data=False).parse_args()
    warnings.simplefilter('ignore')
    MMLogger.get_current_instance().setLevel('ERROR')
    os.environ['HF_HUB_OFFLINE'] = '1'
    args.work_dir.mkdir(parents=True, exist_ok=True)
    journal = args.work_dir / 'sweep.jsonl'
    journal.touch()
    done = dict(map(json.loads, journal.read_text().splitlines()))

    def once(key: str, work: Any, *arguments: Any) -> Any:
        if key not in done:
            done[key] = work(*arguments)
            with journal.open('a') as file:
                print(json.dumps([key, done[key]]), file=file)
        return done[key]

    names = sorted(str(path.relative_to(STOCK)) for path in STOCK.glob('[!_]*/**/*.py'))
    # Drawing random weights is most of a build's time, and these are never used.
    with mock_initialisers():
        configs = {name: entry for name in names if (entry := once(name, survey, name))}
    kinds = defaultdict(list)
    for name, entry in configs.items():
        if entry['outcome'] in OUTCOMES[:2]:
            kinds[entry['kind']].append(name)
    for members in kinds.values():
        name = min(members, key=lambda member: configs[member]['cost'])
        result = once(f'step {name}', attempt, step, name, configs[name]['outcome'])
        for member in members:
            configs[member] = configs[member] | result

    by_head: dict[str, Counter[str]] = defaultdict(Counter)
    for entry in configs.values():
        by_head[entry['head']][entry['outcome']] += 1
    totals = sum(by_head.values(), Counter())
    ordered = sorted(
        by_head.items(), key=lambda item: (-item[1]['KLLoss'], -item[1]['edge head'], item[0])
    )
    rows = [
        (head, *(counts[o] or '' for o in OUTCOMES))
        for head, counts in [(f'**all {len(configs)}**', totals), *ordered]
    ]
    figures = {name: entry['outcome'] for name, entry in configs.items()}
    common.publish('support', figures, ('head', *OUTCOMES), rows)
    if totals['crashes']:
        raise SystemExit({n: e['why'] for n, e in configs.items() if e['outcome'] == 'crashes'})


def mock_initialisers() -> Any:
    draws = dict.fromkeys(('uniform_', 'normal_'), lambda tensor, *args, **kwargs: tensor)
    return mock.patch.multiple(torch.Tensor, **draws)


if __name__ == '__main__':
    main()
