"""WIDER FACE and FDDB, read from their original text files."""

from pathlib import Path

import numpy as np
from mmdet.datasets import BaseDetDataset
from mmdet.registry import DATASETS

from ..files import Record, read_lines
from .face_lists import ellipse_bounds, read_face_list, read_fddb_folds
from .images import image_size
from .records import corners

_WIDER_INVALID_COLUMN = 7


class _FaceDataset(BaseDetDataset):
    METAINFO = dict(classes=('face',), palette=[(0, 200, 0)])

    def _entry(self, name: str, suffix: str, boxes: np.ndarray, ignored: np.ndarray) -> Record:
        path = Path(self.data_prefix.get('img', '')) / (name + suffix)
        width, height = image_size(path)  # the lists do not say, and batch samplers ask
        instances = [
            dict(bbox=box, bbox_label=0, ignore_flag=int(flag))
            for box, flag in zip(boxes.clip(0, [width, height] * 2).tolist(), ignored)
            if box[2] > box[0] and box[3] > box[1]
        ]
        return dict(
            img_id=name, img_path=str(path), width=width, height=height, instances=instances
        )

    def filter_data(self) -> list[Record]:
        if self.test_mode or not (self.filter_cfg or {}).get('filter_empty_gt'):
            return self.data_list
        return [entry for entry in self.data_list if entry['instances']]


@DATASETS.register_module()
class WiderFaceTextDataset(_FaceDataset):
    """``ann_file`` is a ``wider_face_*_bbx_gt.txt``, or the test set's list of file names.

    Faces marked invalid are ignored regions.
    """

    def load_data_list(self) -> list[Record]:
        path = Path(self.ann_file)
        if path.name.endswith('filelist.txt'):
            entries = {name: np.zeros((0, 10)) for _, name in read_lines(path)}
        else:
            entries = read_face_list(path, (10,))
        return [
            self._entry(name, '', corners(rows[:, :4]), rows[:, _WIDER_INVALID_COLUMN])
            for name, rows in entries.items()
        ]


@DATASETS.register_module()
class FDDBDataset(_FaceDataset):
    """``ann_file`` is the folds' folder, or one fold. A face is the box around its ellipse."""

    def load_data_list(self) -> list[Record]:
        return [
            self._entry(name, '.jpg', ellipse_bounds(ellipses), np.zeros(len(ellipses), bool))
            for fold in read_fddb_folds(Path(self.ann_file)).values()
            for name, ellipses in fold.items()
        ]
