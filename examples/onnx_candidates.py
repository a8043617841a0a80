"""Finish the job of `export --candidates`: python onnx_candidates.py MODEL.onnx IMAGE"""

import json
import sys

import mmcv
import onnxruntime
import torch
from mmcv.transforms import Compose
from mmengine.registry import init_default_scope

from mmdet_uncertainty import ops


def detect(session, image):
    """A BGR image to xyxy boxes, scores, labels and σ, in its own pixels."""
    about = json.loads(session.get_modelmeta().custom_metadata_map['mmdet_uncertainty'])
    steps = [
        {k: tuple(v) if isinstance(v, list) else v for k, v in s.items()} for s in about['pipeline']
    ]
    resized = Compose(steps)(dict(img=image))
    boxes, scores, labels, stds = map(
        torch.from_numpy, session.run(None, {'image': resized['img']})
    )
    scale = torch.tensor(resized['scale_factor'] * 2)
    candidates = boxes / scale, scores, stds / scale, labels

    boxes, scores, stds, keep = ops.vote_detections([candidates], **about['vote'])[0]
    if about['calibration']:
        stds, inner, outer = ops.Calibration(**about['calibration']).apply(
            boxes, stds, labels[keep]
        )
    return boxes, scores, labels[keep], stds


if __name__ == '__main__':
    init_default_scope('mmdet')
    found = detect(onnxruntime.InferenceSession(sys.argv[1]), mmcv.imread(sys.argv[2]))
    for box, score, label, std in zip(*(field.tolist() for field in found)):
        print(json.dumps(dict(box=box, score=score, label=label, std=std)))
