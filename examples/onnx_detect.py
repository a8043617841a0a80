"""Finish an exported model's job: python onnx_detect.py MODEL.onnx IMAGE"""

import json
import sys

import mmcv
import onnxruntime
import torch

from mmdet_uncertainty import ops


def detect(session, image):
    """A BGR image to xyxy boxes, scores, labels and σ, in its own pixels."""
    about = json.loads(session.get_modelmeta().custom_metadata_map['mmdet_uncertainty'])
    scale = tuple(about['scale']) if isinstance(about['scale'], list) else about['scale']
    resized = (mmcv.imrescale if about['keep_ratio'] else mmcv.imresize)(image, scale)
    boxes, scores, labels, stds = map(torch.from_numpy, session.run(None, {'image': resized}))
    back = torch.tensor(image.shape[1::-1] * 2) / torch.tensor(resized.shape[1::-1] * 2)
    candidates = boxes * back, scores, stds * back, labels

    boxes, scores, stds, keep = ops.vote_detections([candidates], **about['vote'])[0]
    if about['calibration']:
        stds, inner, outer = ops.Calibration(**about['calibration']).apply(
            boxes, stds, labels[keep]
        )
    return boxes, scores, labels[keep], stds


if __name__ == '__main__':
    found = detect(onnxruntime.InferenceSession(sys.argv[1]), mmcv.imread(sys.argv[2]))
    for box, score, label, std in zip(*(field.tolist() for field in found)):
        print(json.dumps(dict(box=box, score=score, label=label, std=std)))
