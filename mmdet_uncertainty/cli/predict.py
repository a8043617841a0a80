"""Detect in an image or a folder; write results.json and pictures with error bars."""

import argparse
from pathlib import Path

from ..errors import InputError
from .common import SCORE, add_model_arguments, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add(
        'images',
        type=Path,
        metavar='IMAGES',
        help='an image, a folder, or COCO labels that list some',
    )
    add('--out', type=Path, required=True, metavar='DIR')
    add('--score-thr', type=SCORE, default=0.3, help='for the pictures only (default: 0.3)')
    add('--no-pictures', action='store_true', help='write results.json alone')
    add('--confidence', action='store_true', help="also draw UnitBox's confidence map and ellipses")
    add('--fast', action='store_true', help='use bfloat16 where the hardware has it')


def run(args: argparse.Namespace) -> None:
    from PIL import Image

    from ..datasets.folder import open_labelled_images
    from ..datasets.images import list_images, read_image
    from ..datasets.results import to_records
    from ..engine.loading import load_detector, model_files
    from ..engine.predicting import Predictor
    from ..files import replacing, write_json
    from ..visualization.bands import draw_confidence, draw_detections

    if args.images.suffix.lower() == '.json':
        data = open_labelled_images(args.images)
        root = data.image_dir
        images = [(image['id'], root / image['file_name']) for image in data.labels.images]
    else:
        root = args.images if args.images.is_dir() else args.images.parent
        images = list(enumerate(list_images(args.images), 1))
    outputs = [(args.out / name).resolve() for name in ('pictures', 'confidence')]
    if any(root.resolve().is_relative_to(output) for output in outputs):
        raise InputError(f'The pictures would overwrite {args.images}. Choose another --out.')
    images = [pair for pair in images if not any(map(pair[1].resolve().is_relative_to, outputs))]
    if not images:
        raise InputError(f'{args.images} holds no images. Give a folder of JPEG or PNG files.')
    model = load_detector(*model_files(args.model), args.device)
    predictor = Predictor(model, args.fast, keep_confidence=args.confidence)
    ids = [category['id'] for category in model.categories]

    def save(picture: Image.Image, folder: Path, name: Path) -> None:
        name = Path(*(part for part in name.parts if part not in ('..', name.anchor)))
        writable = name.suffix.lower() in ('.jpg', '.jpeg', '.png')
        with replacing(folder / (name if writable else f'{name}.png')) as partial:
            picture.save(partial, quality=92, compress_level=1)

    records, broken = [], 0
    for number, (image_id, path) in enumerate(images, 1):
        try:
            image = read_image(path)
        except InputError as error:
            say(f'error: {error}')
            broken += 1
            continue
        sample, name = (
            predictor.sample(image),
            path.relative_to(root) if path.is_relative_to(root) else path,
        )
        pred = sample.pred_instances.to_dict()
        records += to_records(pred, ids, image_id=image_id, file_name=name.as_posix())
        if not args.no_pictures:
            classes = model.dataset_meta['classes']
            save(draw_detections(image[..., ::-1], pred, classes, args.score_thr), outputs[0], name)
        if args.confidence:
            save(draw_confidence(image[..., ::-1], sample, args.score_thr), outputs[1], name)
        if number % 100 == 0:
            say(f'{number}/{len(images)} images')
    write_json(args.out / 'results.json', records)
    say(f'Wrote {len(records)} detections in {len(images) - broken} images to {args.out}.')
    if broken:
        raise InputError(f'{broken} of {len(images)} images could not be read; the rest are done.')
