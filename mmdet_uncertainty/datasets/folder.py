"""Opens labels of any format, and finds their images however the folder is laid out."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError
from ..files import Record
from ..progress import say
from .formats import coco, find_splits
from .formats.splits import Splits
from .images import image_size, list_images
from .labels import Labels
from .paths import PathIndex, parts_of


def _image_places(labels: Labels) -> list[Path]:
    if labels.image_dir:
        return [labels.image_dir]
    split, folder = labels.source.stem.removeprefix('instances_'), labels.source.absolute().parent
    subfolders = (f'images/{split}', split, 'images', 'data', '')
    return [root / sub for root in (folder, folder.parent) for sub in subfolders]


def _locate(labels: Labels, places: list[Path], given: bool) -> tuple[Path, list[str]]:
    """The images' folder, and each one's name in it."""
    names, places = [i['file_name'] for i in labels.images], [p for p in places if p.is_dir()]
    usable = [name for name in names[:20] if not (given and Path(name).is_absolute())]
    hits = [sum((place / name).is_file() for name in usable) for place in places]
    if any(hits) and all((places[hits.index(max(hits))] / name).is_file() for name in names):
        return places[hits.index(max(hits))], names
    # The paths are a tool's own, or start on another machine.
    missing = names[0]
    for place in [places[hits.index(max(hits))]] if any(hits) else places:
        around = labels.source.absolute().parent.parent
        if not (given or any(hits)) and place in (around, around / 'data'):
            continue  # other data sets lie there too
        files = [path.relative_to(place).as_posix() for path in list_images(place)]
        index, located = PathIndex(files), dict[str, str]()
        for name in dict.fromkeys(names):
            foreign = not any(hits) or '/'.join(parts_of(name)) != name or '://' in name
            fits = [files[n] for n in index.find(name)] * foreign
            fits = [name] if any(hits) and (place / name).is_file() else fits
            if not fits:
                missing = name if located or any(hits) else missing
                break
            if len(fits) > 1:
                raise InputError(
                    f'{labels.source} names {name}, which fits both {fits[0]} and {fits[1]} in '
                    f'{place}. Give longer paths, or --images.'
                )
            if (other := located.setdefault(fits[0], name)) != name:
                raise InputError(
                    f'{labels.source} names {other} and {name}, and only {place / fits[0]} fits '
                    'them. Restore their folders.'
                )
        else:
            renamed = {name: file for file, name in located.items()}
            return place, [renamed[name] for name in names]
    where = f'in {labels.image_dir}' if labels.image_dir else 'near it'
    raise InputError(
        f'{labels.source} names the image {missing}, which is not {where}. Restore it or, if the '
        'images have moved, give their folder with --images.'
    )


def with_images(labels: Labels, images: Path | None = None) -> Labels:
    """Check that each image is there and has the size that the labels state, if they do."""
    if not labels.images or not all('file_name' in image for image in labels.images):
        raise InputError(f'{labels.source} must list images, each with a file_name.')
    if images and labels.format == 'COCO':
        split = labels.source.stem.removeprefix('instances_')
        labels, places = dataclasses.replace(labels, image_dir=images), [images / split, images]
    else:
        places = _image_places(labels)
    folder, names = _locate(labels, places, given=images is not None)
    records = []
    for image, name in zip(labels.images, names):
        size, stated = image_size(folder / name), (image['width'], image['height'])
        if all(stated) and stated != size:
            cure = 'Correct the labels, or use the image that was labelled.'
            if stated == size[::-1]:
                cure = 'If it was labelled without its EXIF rotation, remove that tag from it.'
            raise InputError(
                f'{folder / name} is {size[0]}×{size[1]} as displayed, but {labels.source} says '
                f'{stated[0]}×{stated[1]}. {cure}'
            )
        records.append(image | dict(file_name=name, width=size[0], height=size[1]))
    return dataclasses.replace(labels, images=records, image_dir=folder.resolve())


def checked(labels: Labels) -> Labels:
    """Refuse labels that cannot be what their maker meant, and drop empty boxes."""
    if labels.format == 'COCO':
        coco.check_box_form(labels)
    if labels.annotations and all(record['iscrowd'] for record in labels.annotations):
        raise InputError(
            f'{labels.source}: every box is marked as a crowd, ignored or difficult, so none '
            'counts. Set iscrowd, or that mark, to 0 on single objects.'
        )
    return labels.without_empty_boxes()


def _one_of(splits: Splits, path: Path, prefer: str) -> Labels:
    name = next(name for name in (prefer, 'val', 'test', 'train', 'all') if name in splits)
    if len(splits) > 1:
        say(f'Using the {name} split of {path}.')
    return splits[name]()


def read_labels(path: Path, images: Path | None = None) -> Labels:
    """For scoring, which can do without the images. Of a whole data set, its val split."""
    labels = _one_of(find_splits(path, images), path, 'val')
    if not all(image['width'] and image['height'] for image in labels.images):
        labels = with_images_if_there(labels, images) or labels
    return checked(labels)


def with_images_if_there(labels: Labels, images: Path | None) -> Labels | None:
    try:
        return with_images(labels, images)
    except InputError:
        if images:
            raise
        return None


def open_labelled_images(path: Path, images: Path | None = None, prefer: str = 'val') -> Labels:
    """Labels whose images are all there. Of a whole data set, the split that is preferred."""
    return checked(with_images(_one_of(find_splits(path, images), path, prefer), images))


def for_classes(labels: Labels, categories: Sequence[Record]) -> Labels:
    """With a model's categories, matched by name. Says what was dropped."""
    if not {category['name'] for category in categories} & set(labels.class_names):
        raise InputError(
            f"{labels.source} has none of the model's class names. Rename its classes."
        )
    labels = labels.with_categories(categories)
    if labels.dropped:
        say(f'Dropped boxes in {labels.source}: {labels.describe_dropped()}.')
    return labels
