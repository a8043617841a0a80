"""Swap KLLoss into every stock config of MMDetection, and write the docs' support table.

Every config is built. One config for each distinct detector, head, coder and loss also trains a
step and predicts. Run it beside a compiled mmcv, which has the ops that some configs need.
"""

import copy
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
from mmdet_uncertainty.engine.run_config import all_dicts, final_head_cfg, final_test_cfg

STOCK = Path(mmdet.__file__).parent / '.mim/configs'
SIZE = (288, 288)
# Few samples, and a threshold at which untrained weights detect something.
QUICK = dict(num=32, max_per_img=20, score_thr=1e-4)
OUTCOMES = ('works', 'refused', 'no box loss', 'stock fails', 'needs a download', 'crashes')


def model_config(name: str, swapped: bool) -> Any:
    cfg = Config.fromfile(STOCK / name)
    init_default_scope(cfg.get('default_scope') or 'mmdet')
    for node in all_dicts(cfg.get('model')):
        for key in ('init_cfg', 'pretrained', 'teacher_ckpt'):
            if key in node and (key != 'init_cfg' or 'Pretrained' in str(node[key])):
                node[key] = None
        node.update({key: value for key, value in QUICK.items() if key in node})
    if swapped:
        detector = cfg.model.get('detector', cfg.model)
        head = final_head_cfg(detector)
        if head.type == 'SSDHead':
            head.update(type='SSDHeadWithLoss', loss_bbox={})
        head.loss_bbox.type = 'KLLoss'
        test_cfg = final_test_cfg(detector) if detector.get('test_cfg') else {}
        if 'nms' in test_cfg:
            test_cfg['nms'].update(type='VarVotingNMS')
    return cfg.get('model')


def build(name: str, swapped: bool) -> Any:
    return revert_sync_batchnorm(MODELS.build(model_config(name, swapped)))


def step(name: str, swapped: bool) -> None:
    torch.manual_seed(0)
    model = build(name, swapped)
    model.init_weights()
    samples = []
    for _ in range(2):
        shapes = dict.fromkeys(('img_shape', 'ori_shape', 'pad_shape', 'batch_input_shape'), SIZE)
        sample = DetDataSample(metainfo=dict(shapes, scale_factor=(1.0, 1.0), img_id=0))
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
    if swapped:
        grads = [p.grad for n, p in model.named_parameters() if '.variance.' in n]
        assert grads and all(grad is not None and grad.isfinite().all() for grad in grads)
        assert 'pred_instances' not in found or found.pred_instances.bbox_stds.isfinite().all()


def attempt(action: Any, name: str) -> dict[str, str]:
    try:
        action(name, swapped=True)
        return dict(outcome='works')
    except InputError as error:
        return dict(outcome='refused', why=str(error))
    except Exception as error:
        ours = repr(error)[:200]
    try:
        action(name, swapped=False)
    except Exception as error:
        return dict(outcome='stock fails', why=repr(error)[:200])
    return dict(outcome='crashes', why=ours)


def survey(name: str) -> dict[str, Any]:
    try:
        model = model_config(name, swapped=False)
    except Exception as error:
        return dict(outcome='stock fails', why=repr(error)[:200], head='(config does not load)')
    if not model or 'type' not in model:
        return {}  # a piece for other configs to inherit
    detector = model.get('detector', model)
    try:
        head = final_head_cfg(detector)
    except InputError:
        return dict(outcome='no box loss', head=detector.get('type', model.type))
    if 'language_model' in model:
        return dict(outcome='needs a download', head=head.type)
    if 'loss_bbox' not in head and head.type != 'SSDHead':
        return dict(outcome='no box loss', head=head.type)
    parts = (
        model,
        detector,
        detector.get('roi_head'),
        head,
        head.get('bbox_coder'),
        head.get('loss_bbox'),
    )
    kind = ' '.join(str((part or {}).get('type')) for part in parts)
    # The plainest backbone stands for its kind.
    cost = (
        10 * ('ResNet' not in str(detector.backbone.type))
        + len(str(model)) / 1e4
        + detector.backbone.get('depth', 50) / 10
    )
    return dict(attempt(build, name), head=head.type, kind=kind, cost=cost)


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
        if entry['outcome'] == 'works':
            kinds[entry['kind']].append(name)
    for members in kinds.values():
        name = min(members, key=lambda member: configs[member]['cost'])
        result = once(f'step {name}', attempt, step, name)
        for member in members:
            configs[member] = configs[member] | result

    by_head: dict[str, Counter[str]] = defaultdict(Counter)
    for entry in configs.values():
        by_head[entry['head']][entry['outcome']] += 1
    totals = sum(by_head.values(), Counter())
    ordered = sorted(by_head.items(), key=lambda item: (-item[1]['works'], item[0]))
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
