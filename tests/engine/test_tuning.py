import pytest
import torch
from mmengine.structures import InstanceData

from mmdet_uncertainty.datasets.labels import Labels
from mmdet_uncertainty.engine.tuning import tune_spread
from mmdet_uncertainty.models.suppression import VoteSettings

BOX, IMAGES = torch.tensor([100.0, 100, 200, 200]), 80
HARD = VoteSettings(method='hard', sigma_t=0.01)


def labelled():
    label = dict(category_id=1, bbox=[100, 100, 100, 100], area=1e4, iscrowd=0)
    annotations = [dict(label, image_id=n) for n in range(IMAGES)]
    return Labels([dict(id=n) for n in range(IMAGES)], [dict(id=1, name='a')], annotations)


def candidates(errors, stds):
    """Twelve in each image, the best-scoring first."""
    shared = dict(scores=torch.linspace(0.9, 0.8, 12), labels=torch.zeros(12).long())
    return [InstanceData(bboxes=BOX + e, bbox_stds=s, **shared) for e, s in zip(errors, stds)]


@pytest.mark.parametrize('sigma_knows', [False, True])
def test_disagreement_counts_only_where_sigma_does_not_know_better(sigma_knows):
    true, unrelated = 0.3 * 10 ** torch.rand(2, IMAGES, 1, 4)
    shared, scatter = true * torch.randn(IMAGES, 1, 4), torch.randn(IMAGES, 12, 4)
    scatter = torch.cat([0 * scatter[:, :2], scatter[:, 2:7], -scatter[:, 2:7]], dim=1)
    stds, spread = (true, unrelated) if sigma_knows else (0 * true + 1, true)
    found = candidates(shared + spread * scatter, stds.expand(-1, 12, 4))
    assert (tune_spread(HARD, labelled(), found).spread_weight == 0) == sigma_knows
