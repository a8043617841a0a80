"""COCO's average precision, with image weights so that it can be bootstrapped."""

import numpy as np

from ..datasets.labels import Labels
from ..datasets.results import Results
from .matching import MAX_DETECTIONS, areas_of, best_first, match

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
SIZES = dict(small=(0, 32**2), medium=(32**2, 96**2), large=(96**2, np.inf))
_RECALLS = np.linspace(0, 1, 101)


class AveragePrecision:
    """Matches once; ``by_threshold`` is then cheap. Agrees with pycocotools."""

    def __init__(
        self, labels: Labels, results: Results, areas: tuple[float, float] = (0, np.inf)
    ) -> None:
        results = best_first(labels, results, MAX_DETECTIONS)
        truth_areas = np.array([record['area'] for record in labels.annotations])
        ignored = labels.crowd | (truth_areas < areas[0]) | (truth_areas > areas[1])
        matches = match(labels, results, IOU_THRESHOLDS.tolist(), ignored)
        result_areas = areas_of(results.boxes)
        hit = ~np.append(ignored, True)[matches]
        miss = (matches < 0) & (result_areas >= areas[0]) & (result_areas <= areas[1])

        order = np.lexsort((-results.scores, results.category_of))
        starts = np.searchsorted(results.category_of[order], np.arange(1, len(labels.categories)))
        self._image_count = len(labels.images)
        self._classes = []
        for category, rows in enumerate(np.split(order, starts)):
            truth_images = labels.image_of[~ignored & (labels.category_of == category)]
            self._classes.append(
                (truth_images, results.image_of[rows], hit[:, rows], miss[:, rows])
            )

    def by_class(self, image_weights: np.ndarray | None = None) -> dict[int, np.ndarray]:
        """For each class that has labels, ``(10,)`` AP from 0 to 100 at IoU 0.5 to 0.95."""
        weights = np.ones(self._image_count) if image_weights is None else image_weights
        per_class = {}
        for category, (truth_images, images, hit, miss) in enumerate(self._classes):
            total = weights[truth_images].sum()
            if total == 0:
                continue
            hits, misses = (np.cumsum(kind * weights[images], axis=1) for kind in (hit, miss))
            precision = np.pad(hits / np.maximum(hits + misses, 1e-12), ((0, 0), (0, 1)))
            envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
            reached = [np.searchsorted(row / total, _RECALLS) for row in hits]
            per_class[category] = 100 * np.take_along_axis(envelope, np.array(reached), 1).mean(1)
        return per_class

    def by_threshold(self, image_weights: np.ndarray | None = None) -> np.ndarray:
        """``(10,)``: the mean of ``by_class``."""
        per_class = list(self.by_class(image_weights).values())
        return np.mean(per_class, axis=0) if per_class else np.full(10, np.nan)

    def summary(self) -> dict[str, float | None]:
        """AP, AP50, AP75 and AP90; ``None`` where there is no label to find."""
        values = self.by_threshold()
        named = dict(AP=values.mean(), AP50=values[0], AP75=values[5], AP90=values[8])
        return {name: None if np.isnan(value) else float(value) for name, value in named.items()}


def resampled_weights(image_count: int, draws: int) -> np.ndarray:
    """``(draws, images)``: how often each bootstrap sample holds each image. Seeded."""
    rng = np.random.default_rng(0)
    return rng.multinomial(image_count, np.full(image_count, 1 / image_count), draws).astype(float)
