"""The files that a ``predict`` works on, and where their pictures go."""

import dataclasses
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from ..datasets.folder import open_labelled_images
from ..datasets.images import list_images
from ..datasets.labels import own_id
from ..datasets.video import is_video
from ..errors import InputError
from ..files import Record
from ..visualization.pictures import is_drawn_by_us, list_photos, picture_name


@dataclasses.dataclass(frozen=True)
class Inputs:
    root: Path
    names: list[str]
    """Of images and videos, relative to ``root``."""
    ids: list[object] | None = None
    """Only labels give these, and ``class_ids``."""
    class_ids: Record | None = None

    @classmethod
    def of(cls, sources: Sequence[Path], images: Path | None) -> 'Inputs':
        """The images that labels list, or the files and folders' own under their common folder."""
        first = sources[0]
        has_labels = first.suffix.lower() in ('.json', '.txt', '.xml', '.yaml', '.yml')
        if first.is_dir():
            has_labels = not list_images(first) and any(first.rglob('*.[tx][xm][tl]'))
        if len(sources) == 1 and (has_labels or images):
            labels = open_labelled_images(first, images)
            names, ids = ([image[key] for image in labels.images] for key in ('file_name', 'id'))
            class_ids = {category['name']: own_id(category) for category in labels.categories}
            return cls(labels.image_dir or Path(), names, ids, class_ids)
        sources = [Path(os.path.abspath(source)) for source in sources]
        root = Path(os.path.commonpath([s if s.is_dir() else s.parent for s in sources]))
        start = len(os.path.join(root, ''))
        found = (str(path)[start:] for source in sources for path in list_photos(source))
        return cls(root, list(dict.fromkeys(name.replace(os.sep, '/') for name in found)))

    @cached_property
    def _clashes(self) -> set[str]:
        counts = Counter(str(picture_name(name)) for name in self.names)
        return {name for name, count in counts.items() if count > 1}

    def picture(self, index: int) -> Path:
        """Its name within a folder of pictures. Those that would clash get a number."""
        name = picture_name(self.names[index])
        return name.with_stem(f'{name.stem}-{index + 1}') if str(name) in self._clashes else name

    def pictures(self, index: int, folders: Sequence[Path]) -> list[Path]:
        return [folder / self.picture(index) for folder in folders]

    def has_video(self) -> bool:
        return any(is_video(Path(name)) for name in self.names)

    def _in_the_way(self, results: Path, folders: Sequence[Path]) -> Iterator[Path]:
        if results.is_file():
            with results.open('rb') as file:
                if not file.read(12).startswith((b'[]', b'[{"image_id"')):
                    yield results
        for index in range(len(self.names) if any(map(Path.exists, folders)) else 0):
            for path in self.pictures(index, folders):
                if path.exists() and not is_drawn_by_us(path):
                    yield path

    def refuse_to_overwrite(self, results: Path, folders: Sequence[Path]) -> None:
        for path in self._in_the_way(results, folders):
            raise InputError(f'`predict` would overwrite {path}. Move it, or choose another --out.')
