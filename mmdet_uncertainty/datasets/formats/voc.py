"""Pascal VOC: an XML file for each image, whose pixels are counted from 1."""

import functools
from pathlib import Path
from xml.etree import ElementTree

from ...errors import InputError
from ...files import Record, list_files, read_bytes, read_lines
from ..images import list_images
from ..labels import Labels, annotation
from ..paths import parts_of
from ..records import class_name, four_numbers, xywh
from .splits import Splits, by_split, subfolders

_CORNERS = ('xmin', 'ymin', 'xmax', 'ymax')


def _named(folder: Path, *names: str) -> Path:
    """The subfolder with one of these names, in any case, or else the folder itself."""
    return next((path for path in subfolders(folder) if path.name.lower() in names), folder)


def find_splits(path: Path, images: Path | None) -> Splits:
    def reader(source: Path, root: Path) -> functools.partial[Labels]:
        return functools.partial(_read, source, root, images)

    if path.is_file():
        lists = [folder for folder in path.absolute().parents if folder.name == 'ImageSets']
        return dict(all=reader(path, (*lists, path.absolute())[0].parent))
    if len(years := sorted(path.glob('*/ImageSets'))) == 1:  # as in VOCdevkit
        path = years[0].parent
    if not list_files(path, ('.xml',)):
        return {}
    stated = {file.stem.lower(): file for file in path.glob('ImageSets/Main/[!.]*.txt')}
    names = dict(train=('train', 'trainval'), val=('val', 'valid', 'validation'), test=('test',))
    sets = {split: stated[n] for split, own in names.items() for n in own[::-1] if n in stated}
    if 'train' in sets:
        return {split: reader(file, path) for split, file in sets.items() if read_lines(file)}
    folders = by_split(path, subfolders(_named(path, 'annotations', 'labels'))) or dict(all=path)
    return {split: reader(folder, folder) for split, folder in folders.items()}


def _image_folder(root: Path, images: Path | None) -> Path:
    """Beside the XML files, or in a folder for images there or further up."""
    own, root = ('jpegimages', 'images'), root.absolute()
    ups = [up for up in (root.parent, root.parent.parent) if _named(up, *own) != up]
    tops = [images] if images else [_named(root, *own), *(_named(up, *own) for up in ups)]
    places = [place for top in tops for place in (top / root.name, top) if place.is_dir()]
    return next((place for place in places if list_images(place)), root)


def _object(node: ElementTree.Element) -> tuple[str, list[float], bool]:
    name = class_name(node.findtext('name') or '')
    more = {a.findtext('name'): a.findtext('value') for a in node.iterfind('attributes/attribute')}
    if node.find('robndbox') is not None or float(more.get('rotation') or 0) % 180:
        raise ValueError(f'a box of {name!r} has a rotation, and must be upright')
    if not name:
        raise ValueError('an object has no name')
    stated = dict(bndbox=[node.findtext(f'bndbox/{corner}') for corner in _CORNERS])
    box = xywh(*(value - 1 for value in four_numbers(stated, 'bndbox')))  # as MMDetection reads it
    return name, box, (node.findtext('difficult') or '').strip().lower() in ('1', 'true')


def _read(source: Path, root: Path, images: Path | None) -> Labels:
    folder, image_dir = _named(root, 'annotations', 'labels'), _image_folder(root, images)
    if source.is_dir():
        files = list_files(folder, ('.xml',))
    elif source.suffix.lower() == '.xml':
        files = [folder / source.name]
    else:
        files = list(dict.fromkeys(folder / f'{line}.xml' for _, line in read_lines(source)))
    by_stem: dict[Path, list[Path]] = {}
    for name in (path.relative_to(image_dir) for path in list_images(image_dir)):
        by_stem.setdefault(name.with_suffix(''), []).append(name)

    records, objects = list[Record](), []
    for number, file in enumerate(files, 1):
        try:
            tree = ElementTree.fromstring(read_bytes(file).strip(b'\x1a\r\n \t'))
            if tree.tag != 'annotation':
                raise ValueError('it is not a Pascal VOC <annotation>')
            size = {k: int(float(tree.findtext(f'size/{k}') or 0)) for k in ('width', 'height')}
            objects += [(number, *_object(node)) for node in tree.iterfind('object')]
        except InputError:
            raise
        except (ElementTree.ParseError, LookupError, OverflowError, ValueError) as error:
            raise InputError(f'{file}: {error}. Correct it, and save it as UTF-8.') from None
        # <filename> goes stale when files are renamed, so the XML file's own name comes first.
        stem = file.relative_to(folder).with_suffix('')
        stated = Path(*parts_of((tree.findtext('filename') or '').strip())[-1:])
        alike = by_stem.get(stem, [])
        name = alike[0] if len(alike) == 1 else stem.parent / (stated.name or f'{stem.name}.jpg')
        records.append(dict(size, id=number, file_name=name.as_posix()))
    ids = {name: number for number, name in enumerate(sorted({o[1] for o in objects}), 1)}
    boxes = [annotation(n, o[0], ids[o[1]], *o[2:]) for n, o in enumerate(objects, 1)]
    categories = [dict(id=number, name=name) for name, number in ids.items()]
    return Labels(records, categories, boxes, image_dir=image_dir, source=source, format='VOC')
