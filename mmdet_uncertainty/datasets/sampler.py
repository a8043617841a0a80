"""Drawing training images by how many objects they hold."""

from collections.abc import Iterator

import torch
from mmdet.registry import DATA_SAMPLERS
from mmengine.dataset import BaseDataset, InfiniteSampler


@DATA_SAMPLERS.register_module()
class ObjectCountSampler(InfiniteSampler):
    """Draws an image in proportion to the square root of one more than its number of objects.

    A crop shows little of an image, so with equal odds a lone face is seen many times before most
    faces of a crowd are seen once.

    Args:
        min_size: objects with a shorter side, in pixels, do not count.
        options: as for mmengine's ``InfiniteSampler``.
    """

    def __init__(self, dataset: BaseDataset, min_size: float = 0, **options: object) -> None:
        super().__init__(dataset, **options)
        counts = []
        for index in range(len(dataset)):
            boxes = [
                i['bbox'] for i in dataset.get_data_info(index)['instances'] if not i['ignore_flag']
            ]
            counts.append(sum(min(x2 - x1, y2 - y1) >= min_size for x1, y1, x2, y2 in boxes))
        self._odds = (1 + torch.tensor(counts)).sqrt()

    def _infinite_indices(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self.seed)
        while True:
            # Each round holds every image as often as its odds say, to within one.
            shares = self._odds + torch.rand(self.size, generator=generator)
            indices = torch.repeat_interleave(shares.long())
            yield from indices[torch.randperm(len(indices), generator=generator)].tolist()
