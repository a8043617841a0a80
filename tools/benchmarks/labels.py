"""Labels in COCO, YOLO and VOC: the same boxes and scores, and the time and memory of many."""

import json
import os
import subprocess
import sys
from pathlib import Path

import common
import numpy as np
from PIL import Image

from mmdet_uncertainty import evaluate
from mmdet_uncertainty.datasets.folder import open_labelled_images
from mmdet_uncertainty.datasets.labels import Labels, annotation
from mmdet_uncertainty.files import write_text

FORMATS = ('coco.json', 'yolo', 'voc')
MEASURE = """
import resource, sys, time
from pathlib import Path
from mmdet_uncertainty.datasets.folder import open_labelled_images
used = lambda: int(Path('/proc/self/statm').read_text().split()[1]) * resource.getpagesize()
before, start = used(), time.process_time()
labels = open_labelled_images(Path(sys.argv[1]))
peak = int(Path('/proc/self/status').read_text().split('VmHWM:')[1].split()[0]) * 1024
print([len(labels.annotations), time.process_time() - start, (peak - before) / 1e6])
"""


def write_formats(labels: Labels, folder: Path) -> None:
    for name in ('yolo/labels', 'voc/Annotations'):
        (folder / name).mkdir(parents=True, exist_ok=True)
    write_text(folder / 'coco.json', labels.as_json(image_dir='yolo/images'))
    write_text(folder / 'yolo/classes.txt', '\n'.join(labels.class_names))
    per_image = np.split(
        order := np.argsort(labels.image_of, kind='stable'),
        np.searchsorted(labels.image_of[order], range(1, len(labels.images))),
    )
    for index, (image, rows) in enumerate(zip(labels.images, per_image)):
        for link in (
            folder / sub / image['file_name'] for sub in ('yolo/images', 'voc/JPEGImages')
        ):
            link.parent.mkdir(exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(labels.path(index).resolve())
        lines, objects, size = [], [], np.array([image['width'], image['height']] * 2)
        for box, label in zip(labels.boxes[rows], labels.category_of[rows]):
            shares = np.r_[(box[:2] + box[2:]) / 2, box[2:] - box[:2]] / size
            lines.append(f'{label} ' + ' '.join(f'{share:.6f}' for share in shares))
            corners = ''.join(
                f'<{k}>{v + 1:g}</{k}>' for k, v in zip(('xmin', 'ymin', 'xmax', 'ymax'), box)
            )
            objects.append(
                f'<object><name>{labels.class_names[label]}</name><bndbox>{corners}</bndbox></object>'
            )
        stem = Path(image['file_name']).stem
        (folder / f'yolo/labels/{stem}.txt').write_text('\n'.join(lines))
        (folder / f'voc/Annotations/{stem}.xml').write_text(
            f'<annotation>{"".join(objects)}</annotation>'
        )


def many(count: int, folder: Path) -> Labels:
    """50 boxes on each image."""
    folder.mkdir(parents=True, exist_ok=True)
    Image.new('L', (640, 480)).save(folder / 'blank.jpg')
    images = [dict(id=n, file_name=f'{n}.jpg', width=640, height=480) for n in range(count // 50)]
    for image in images:
        if not (folder / image['file_name']).exists():
            os.link(folder / 'blank.jpg', folder / image['file_name'])
    boxes = np.random.default_rng(0).integers(5, 200, (count, 4)).tolist()
    records = [annotation(n, n // 50, n % 3, box, False) for n, box in enumerate(boxes)]
    return Labels(images, [dict(id=n, name='abc'[n]) for n in range(3)], records, image_dir=folder)


def main() -> None:
    args = common.parser(__doc__).parse_args()
    run, work = (
        common.fit(args.work_dir / 'bccd_gfl_0', args.data / 'bccd'),
        args.work_dir / 'labels',
    )
    val = open_labelled_images(args.data / 'bccd/val.json')
    write_formats(val, work / 'bccd')
    for count in (10**5, 10**6):
        write_formats(many(count, work / f'images-{count}'), work / str(count))
    figures = {}
    for name in FORMATS:
        read = open_labelled_images(work / 'bccd' / name)
        apart = np.abs(np.sort(read.boxes, axis=0) - np.sort(val.boxes, axis=0)).max()
        scores = evaluate(work / 'bccd' / name, run / 'val_results.json')
        row = {'bccd: boxes differ by, px': apart, 'AP': scores.ap}
        row['NLL'] = scores.uncertainty['model']['nll']['value']
        for count in (10**5, 10**6):
            output = subprocess.check_output(
                [sys.executable, '-c', MEASURE, work / str(count) / name]
            )
            loaded, row[f'{count:,} labels, s'], row[f'{count:,}, MB'] = json.loads(output)
            assert loaded == count
        figures[name.removesuffix('.json').upper()] = row
    rows = [(name, *(f'{value:.4g}' for value in row.values())) for name, row in figures.items()]
    common.publish('labels', figures, ('', *figures['COCO']), rows)


if __name__ == '__main__':
    main()
