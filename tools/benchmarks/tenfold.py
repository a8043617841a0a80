"""Time `fit`'s steps and the other commands on ten times bccd."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import common
import cv2
from short_runs import short_run

from mmdet_uncertainty.api import fitting
from mmdet_uncertainty.files import read_json, write_json

STEPS = dict(
    make_plan='read and check the data', _add_edge_head='the edge head', _calibrate='calibrate',
    write_scores='evaluate, with the report',
)  # fmt: skip


def tenfold(source: Path, folder: Path) -> Path:
    """Each copy is a little brighter, or it would be known for a copy."""
    (folder / 'images').mkdir(parents=True, exist_ok=True)
    for split in ('train.json', 'val.json'):
        labels, images, boxes = read_json(source / split), [], []
        for copy in range(10):
            for image in labels['images']:
                pixels = cv2.imread(str(source / 'images' / Path(image['file_name']).name))
                name = f'{copy}-{image["id"]}-{split}.jpg'
                cv2.imwrite(str(folder / 'images' / name), cv2.add(pixels, (copy + 1,) * 4))
                images.append(image | dict(id=10 * image['id'] + copy, file_name=name))
            boxes += [
                box | dict(id=10 * box['id'] + copy, image_id=10 * box['image_id'] + copy)
                for box in labels['annotations']
            ]
        write_json(folder / split, labels | dict(images=images, annotations=boxes))
    return folder


def main() -> None:
    args, seconds = common.parser(__doc__).parse_args(), {}
    trained = short_run('faster-rcnn', args.data, args.work_dir)
    work = args.work_dir / 'tenfold'
    data, run = tenfold(args.data / 'bccd', work / 'data'), work / 'run'

    def timed(title: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start, result = time.monotonic(), function(*arguments)
            seconds[f'`fit`: {title}'] = time.monotonic() - start
            return result

        return call

    with contextlib.ExitStack() as stack:
        for name, title in STEPS.items():
            step = timed(title, getattr(fitting, name))
            stack.enter_context(mock.patch.object(fitting, name, step))
        fitting.fit(data, work_dir=run, retrofit=trained, overwrite=True)

    val, results = data / 'val.json', run / 'val_results.json'
    commands = {
        '`calibrate` on val': ('calibrate', run, val, '--out', work / 'calibrated.pth'),
        '`audit` on val': ('audit', run, val, '--out', work / 'audit'),
        '`evaluate`': ('evaluate', val, results),
        '`evaluate --report`': ('evaluate', val, results, '--report', work / 'report.html'),
    }
    seconds |= {k: common.command('mmdet-uncertainty', *words) for k, words in commands.items()}
    rows = [(name, f'{value:.1f}') for name, value in seconds.items()]
    common.publish('tenfold', seconds, ('2,180 train and 730 val images', 'seconds'), rows)


if __name__ == '__main__':
    main()
