import itertools

import numpy as np
import pytest
from mmengine.dataset import BaseDataset

from mmdet_uncertainty import ObjectCountSampler


class Images(BaseDataset):
    def load_data_list(self):
        face, speck = (dict(bbox=[0, 0, side, 30], ignore_flag=0) for side in (20, 5))
        crowd = dict(face, ignore_flag=1)
        return [dict(instances=i) for i in ([], [face] * 8, [face, speck, speck, crowd])]


def drawn(count, **options):
    return list(itertools.islice(ObjectCountSampler(Images(), min_size=10, **options), count))


def test_odds_are_the_root_of_one_more_than_the_count():
    counts = np.bincount(drawn(5000, seed=0))
    assert counts / counts[0] == pytest.approx([1, 3, 2**0.5], rel=0.04)


def test_the_seed_decides_the_order():
    assert drawn(50, seed=1) == drawn(50, seed=1) != drawn(50, seed=2)
