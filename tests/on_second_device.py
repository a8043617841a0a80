"""Run by `test_second_device.py`, in a process that has that device."""

import copy
import json
import os

import pytest
import torch
from detectors import batch, config, lively, total_loss

from mmdet_uncertainty import fit
from mmdet_uncertainty.engine.inference import Inference


def test_it_keeps_cudas_rules():
    there = torch.ones(2, device='second')
    assert (there[torch.tensor([1])] + torch.tensor(2)).tolist() == [3]
    with pytest.raises(RuntimeError, match='two devices'):
        there + torch.ones(2)
    with pytest.raises(RuntimeError, match='two devices'):
        torch.ones(2)[there.long()]
    with pytest.raises(TypeError, match='numpy'):
        there.numpy()


@pytest.mark.parametrize('family', ['gfl', 'mask', 'detr', 'unitbox'])
def test_the_loss_and_the_boxes_are_the_cpus(family):
    here, (images, samples) = lively(config(family)), batch()
    for sample in samples:
        sample.gt_instances.labels[:] = 0
    pixels = torch.randint(256, (128, 160, 3), dtype=torch.uint8).numpy()
    outcomes = []
    for device in ('cpu', 'second'):
        model = copy.deepcopy(here).to(device)
        scores = Inference(model).sample(pixels).pred_instances.scores
        torch.manual_seed(0)
        loss = total_loss(model.train(), images.to(device), [s.to(device) for s in samples])
        loss.backward()
        assert scores.device.type == loss.device.type == device
        outcomes.append([scores[0].item(), loss.item()])
    assert outcomes[1] == pytest.approx(outcomes[0], rel=0.01)


def test_predict_writes_the_cpus_calibrated_boxes(cli, tmp_path):
    best = []
    for device in ('cpu', 'second'):
        out = tmp_path / device
        cli('predict', os.environ['RUN'], os.environ['IMAGE'], '--out', out, '--device', device)
        best.append(json.loads((out / 'results.json').read_text())[0])
    for field in ('bbox', 'bbox_std', 'bbox_outer'):
        assert best[1][field] == pytest.approx(best[0][field], abs=0.02)


def test_fit_stores_weights_that_load_without_the_device(tmp_path):
    options = dict(init=os.environ['RUN'], iterations=2, batch_size=2, device='second')
    fit(os.environ['LABELS'], work_dir=tmp_path, **options)
    weights = torch.load(tmp_path / 'model.pth', weights_only=True)['state_dict']
    assert any(name.startswith('edge_head.') for name in weights)
    assert all(value.is_cpu for value in weights.values() if torch.is_tensor(value))
