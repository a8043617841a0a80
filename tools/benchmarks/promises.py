"""Two things that must not change a run: augmented copies of its photos, and a second process."""

import dataclasses
import json
import sys
from pathlib import Path

import common
from PIL import Image

from mmdet_uncertainty.datasets.folder import open_labelled_images
from mmdet_uncertainty.datasets.generated import SIZE, generate_folder
from mmdet_uncertainty.files import write_text

SHORT = '--config', 'demo', '--iterations', 300
FLIPS = (None, Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM)


def with_copies(folder: Path) -> Path:
    """Each training photo as three files, named as Roboflow names them."""
    generate_folder(folder, train=400, val=300)
    labels, images, boxes = open_labelled_images(folder / 'train.json'), [], []
    for copy, flip in enumerate(FLIPS):
        for index, image in enumerate(labels.images):
            photo, name = Image.open(labels.path(index)), f'{image["id"]}_jpg.rf.{copy}{index}.jpg'
            (photo if flip is None else photo.transpose(flip)).save(
                folder / 'images' / name, quality=92
            )
            images.append(image | dict(id=f'{copy}-{image["id"]}', file_name=name))
        for record in labels.annotations:
            box = list(record['bbox'])
            if copy:
                box[copy - 1] = SIZE - box[copy - 1] - box[copy + 1]
            boxes.append(record | dict(image_id=f'{copy}-{record["image_id"]}', bbox=box))
    copies = dataclasses.replace(labels, images=images, annotations=boxes)
    write_text(folder / 'train.json', copies.as_json(image_dir='images'))
    return folder


def main() -> None:
    work = common.parser(__doc__, data=False).parse_args().work_dir / 'promises'
    data = with_copies(work / 'data')
    runs = {'one process': common.fit(work / 'one', data, *SHORT, '--batch-size', 8)}
    runs['two processes'] = work / 'two'
    if not (work / 'two/metrics.json').exists():
        launcher = '-m', 'torch.distributed.run', '--standalone', '--nproc-per-node', 2
        launcher += '--local-addr', '127.0.0.1', '-m', 'mmdet_uncertainty.cli'
        options = *SHORT, '--batch-size', 4, '--work-dir', work / 'two'
        common.command(sys.executable, *launcher, 'fit', data, *options)
    figures = {}
    for title, run in runs.items():
        metrics = json.loads((run / 'metrics.json').read_text())
        *_, before, after = (row['AP'] for row in metrics['comparison'].values())
        figures[title] = before, after, metrics['uncertainty']['model']['box_coverage']
    covers = '{value:.1%} ({low:.1%}, {high:.1%})'
    rows = [(t, f'{a:.1f}', f'{b:.1f}', covers.format(**c)) for t, (a, b, c) in figures.items()]
    common.publish('promises', figures, ('', 'AP', 'with the edge head', '90% boxes cover'), rows)


if __name__ == '__main__':
    main()
