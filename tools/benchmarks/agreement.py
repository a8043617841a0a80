"""On val: `predict`, `predict --fast` and the ONNX file, each against `inference_detector`.

The file runs in another Python, which needs only onnxruntime and OpenCV and must not have torch.
"""

import pickle
import subprocess
import tempfile
from pathlib import Path

import common
import numpy as np
import torch
from mmdet.apis import inference_detector
from mmengine.structures import InstanceData

from mmdet_uncertainty import export
from mmdet_uncertainty.datasets.folder import open_labelled_images
from mmdet_uncertainty.datasets.labels import Labels
from mmdet_uncertainty.datasets.results import Results
from mmdet_uncertainty.engine.bfloat16 import has_fast_bfloat16
from mmdet_uncertainty.engine.export.whole import OUTPUTS
from mmdet_uncertainty.engine.export.writing import fits_ellipses
from mmdet_uncertainty.engine.inference import Inference, as_results
from mmdet_uncertainty.evaluation.summary import summarise
from mmdet_uncertainty.runs.detector import load_detector

ALONE = """
import importlib.util, pickle, sys, cv2, onnxruntime
assert not importlib.util.find_spec('torch')
session = onnxruntime.InferenceSession(sys.argv[1])
names = [output.name for output in session.get_outputs()]
found = [session.run(names, {'image': cv2.imread(path)}) for path in sys.argv[2:]]
sys.stdout.buffer.write(pickle.dumps([dict(zip(names, arrays)) for arrays in found]))
"""


def from_onnx(run: Path, val: Labels, python: Path, level: float) -> Results:
    with tempfile.TemporaryDirectory() as folder:
        command = python, '-c', ALONE, export(run, out=f'{folder}/model.onnx').path
        done = subprocess.run(
            [*command, *map(val.path, range(len(val.images)))], stdout=subprocess.PIPE, check=True
        )
    batch = (
        InstanceData(
            metainfo=dict(coverage_level=level),
            **{own: torch.tensor(found[name]) for own, name in OUTPUTS.items() if name in found},
        )
        for found in pickle.loads(done.stdout)
    )
    return as_results(val, batch)


def from_mmdetection(run: Path, val: Labels) -> Results:
    model = load_detector(run)
    paths = (str(val.path(n)) for n in range(len(val.images)))
    return as_results(val, (inference_detector(model, path).pred_instances for path in paths))


def gaps(ours: Results, theirs: Results) -> np.ndarray:
    """For each of their boxes, in pixels: the worst edge of our nearest box of its class."""
    nearest = []
    for image, kind, box in zip(theirs.image_of, theirs.category_of, theirs.boxes):
        alike = ours.boxes[(ours.image_of == image) & (ours.category_of == kind)]
        nearest.append(np.abs(alike - box).max(axis=1).min(initial=np.inf))
    return np.array(nearest)


def main() -> None:
    parser = common.parser(__doc__, data=False)
    parser.add_argument('python', type=Path)
    parser.add_argument('runs', nargs='+', metavar='TITLE=RUN[=IMAGES]', help='other rows stay')
    args, figures = parser.parse_args(), {}
    for title, run, *limit in (each.split('=') for each in args.runs):
        val = open_labelled_images(Path(run) / 'labels/val.json')
        val = val.subset(range(int(limit[0]) if limit else len(val.images)))
        model, theirs = load_detector(run), from_mmdetection(Path(run), val)
        ways = {
            'MMDetection': theirs,
            '`predict`': as_results(val, Inference(model).each_image(val)),
        }
        if not fits_ellipses(model):
            ways['ONNX'] = from_onnx(Path(run), val, args.python, theirs.level)
        if has_fast_bfloat16(next(model.parameters()).device):
            ways['`--fast`'] = as_results(val, Inference(model, fast=True).each_image(val))
        scored = val.ignoring_smaller_than(common.FACE_SIZE * ('face' in val.class_names))
        for way, results in ways.items():
            summary, apart = summarise(scored, results), gaps(results, theirs)
            figures[f'{title}, {len(val.images)} images: {way}'] = dict(
                AP=summary['AP'],
                coverage=summary['uncertainty']['model']['box_coverage']['value'],
                boxes=len(apart),
                past_001=int((apart > 0.01).sum()),
                past_05=int((apart > 0.5).sum()),
            )
    titles = tuple(f'{each.partition("=")[0]},' for each in args.runs)
    figures |= {k: f for k, f in common.stored('agreement').items() if not k.startswith(titles)}
    rows = [
        (
            name,
            f'{f["AP"]:.2f}',
            f'{f["coverage"]:.1%}',
            *(f'{f[k]:,}' for k in ('boxes', 'past_001', 'past_05')),
        )
        for name, f in figures.items()
    ]
    header = '', 'AP', '90% boxes cover', 'boxes', 'off by over 0.01 px', 'over 0.5 px'
    common.publish('agreement', figures, header, rows)


if __name__ == '__main__':
    main()
