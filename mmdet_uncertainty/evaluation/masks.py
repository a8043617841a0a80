"""COCO's average precision of masks, by pycocotools."""

import contextlib
import io

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ..datasets.labels import Labels
from ..datasets.results import Results
from ..errors import InputError


def mask_precision(labels: Labels, results: Results) -> dict[str, float] | None:
    """AP, AP50 and AP75 from 0 to 100, or ``None`` unless every label has a mask."""
    outlined = labels.annotations and all(a.get('segmentation') for a in labels.annotations)
    if results.masks is None or not (outlined and len(results)):
        return None
    truth, owners = COCO(), zip(labels.image_of.tolist(), labels.category_of.tolist())
    truth.dataset = dict(
        info={},
        images=[image | dict(id=index) for index, image in enumerate(labels.images)],
        categories=[dict(id=index) for index in range(len(labels.categories))],
        annotations=[
            record | dict(id=number, image_id=image, category_id=category)
            for number, (record, (image, category)) in enumerate(zip(labels.annotations, owners), 1)
        ],
    )
    columns = results.image_of, results.category_of, results.scores, results.masks
    keys = 'image_id', 'category_id', 'score', 'segmentation'
    records = [dict(zip(keys, row)) for row in zip(*(column.tolist() for column in columns))]
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            truth.createIndex()
            scorer = COCOeval(truth, truth.loadRes(records), 'segm')
            scorer.evaluate()
            scorer.accumulate()
            scorer.summarize()
    except Exception as error:  # it raises the plain kind too
        raise InputError(
            f'A segmentation in {labels.source} or in the results is no mask: {error}. Correct it.'
        ) from None
    return dict(zip(('AP', 'AP50', 'AP75'), (100 * scorer.stats).tolist()))
