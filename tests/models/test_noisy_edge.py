"""Each family overfits a few images whose labels are noisy on one edge, and doubts that edge."""

import pytest
import torch
from detectors import FAMILIES, build, config, sample, total_loss

from mmdet_uncertainty.config_tree import all_dicts

SIZE, BOX, STEPS = (96, 96), [20.0, 16, 68, 64], 70
NARROW = {256: 32, 1024: 64, 2048: 64}


def narrowed(cfg):
    for node in all_dicts([part for name, part in cfg.items() if name != 'backbone']):
        for key, value in node.items():
            if key.endswith(('channels', 'embed_dims')) and isinstance(value, int):
                node[key] = NARROW.get(value, value)
        node.update(
            {k: v for k, v in dict(num_groups=4, num_feats=16, num=16).items() if k in node}
        )
    if 'decoder' in cfg:
        cfg.bbox_head.embed_dims = 32
    return cfg


@pytest.mark.parametrize('family', FAMILIES)
def test_the_noisy_edge_has_the_largest_sigma(family):
    edge = list(FAMILIES).index(family) % 4
    # DINO has its width written into its code.
    model = build(config(family) if family == 'dino' else narrowed(config(family))).train()
    for module in model.modules():
        module.momentum = 0.5  # batch norms must settle within these few steps
    images = torch.zeros(2, 3, *SIZE)
    images[..., 16:64, 20:68] = 2
    images += 0.3 * torch.randn(3, *SIZE)
    with torch.no_grad():  # a random, fixed backbone is enough, and saves most of the time
        features = model.backbone.apply(lambda module: setattr(module, 'training', True))(images)
    model.backbone.forward = lambda _: features
    variance = [p for name, p in model.named_parameters() if '.variance.' in name]
    rest = [p for name, p in model.named_parameters() if '.variance.' not in name]
    optimizer = torch.optim.Adam([dict(params=rest, lr=2e-3), dict(params=variance, lr=1e-2)])
    steps = STEPS * (2 if family == 'yolox' else 1)  # its positives move as it learns
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        boxes = torch.tensor([BOX, BOX])
        boxes[:, edge] += torch.tensor([-11, 11])
        optimizer.zero_grad()
        total_loss(model, images, [sample(box.tolist(), size=SIZE) for box in boxes]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        found = model.eval().predict(
            images, [sample([], size=SIZE) for _ in images], rescale=False
        )[0]
    assert found.pred_instances.bbox_stds[0].argmax() == edge
