"""Trains an edge head on a frozen detector, which runs once on each image that is used."""

import copy
import dataclasses
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from mmengine.structures import InstanceData
from torch import Tensor

from ..datasets.labels import Labels
from ..models.edges import EdgeHead, View
from ..models.edges.head import STATISTICS_BATCHES
from ..models.guards import divergence
from ..models.pipeline import Pipeline, Trace
from ..ops import offsets
from ..progress import progress_of, track
from .bfloat16 import has_fast_bfloat16
from .inference import Inference

CACHE_BYTES = 4 * 2**30
_SNAPSHOTS = 8
_MIN_MATCHES = 20


@dataclasses.dataclass(frozen=True)
class Schedule:
    steps: int
    batch_size: int = 2
    lr: float = 2e-3


def usual_steps(images: int) -> int:
    return min(max(8 * images, 600), 2000)


@dataclasses.dataclass(frozen=True)
class Example:
    """An image's final boxes, its labels and its maps. The maps rest in main memory."""

    detections: InstanceData
    truth: InstanceData
    view: View

    def view_in(self, dtype: torch.dtype) -> View:
        maps = [level.to(self.view.scale.device, dtype) for level in self.view.maps]
        return dataclasses.replace(self.view, maps=maps)


Source = Callable[[], Example]
Map = Callable[[Callable[[int], Example], list[int]], Iterator[Example]]
"""``map``, or ``Inference.map``, which overlaps its calls."""


@dataclasses.dataclass(frozen=True)
class EdgeReport:
    """What the tuning images said of an edge head."""

    step: int
    """The step whose weights made their labels most likely."""
    matches: int
    moves: bool
    """Whether moving the edges did better than leaving them where they are."""

    def __str__(self) -> str:
        if self.moves:
            return f'The edge head moves boxes: that did better on {self.matches} held-out boxes.'
        why = 'showed no gain' if self.matches >= _MIN_MATCHES else 'are too few to show a gain'
        return f'Boxes stay, and the edge head gives only σ: {self.matches} held-out boxes {why}.'


def example_of(inference: Inference, labels: Labels, image: int) -> Example:
    """Runs the detector."""
    trace, rows = Trace(), (labels.image_of == image) & ~labels.crowd
    inference.sample(labels.path(image), Pipeline(inference.model.suppression(), trace=trace))
    detections, view = trace.selected[0], trace.views[0]
    detections.pop('masks', None)
    boxes, classes = labels.boxes[rows], detections.labels.new_tensor(labels.category_of[rows])
    truth = InstanceData(bboxes=view.scale.new_tensor(boxes), labels=classes)
    # With channels last, a projection is one plain matrix product.
    cells = (level.permute(1, 2, 0).to('cpu', torch.bfloat16).contiguous() for level in view.maps)
    maps = [level.permute(2, 0, 1) for level in cells]
    return Example(detections, truth, dataclasses.replace(view, maps=maps))


def examples_of(inference: Inference, labels: Labels) -> list[Source]:
    """For each image that has objects, a function that gives its example."""
    images = np.unique(labels.image_of[~labels.crowd]).tolist()
    return [functools.partial(example_of, inference, labels, image) for image in images]


def _batches(sources: Sequence[Source], plan: Schedule, each: Map = map) -> Iterator[list[Example]]:
    """Drawn from a cache of ``CACHE_BYTES``, through which images that do not fit pass evenly."""
    count = min(len(sources), max(plan.steps * plan.batch_size // 2, 1))
    waiting = each(lambda index: sources[index](), torch.randperm(len(sources))[:count].tolist())
    cache, sizes = deque[Example](), deque[int]()

    def admit(example: Example) -> bool:
        """Whether that took no other's place."""
        cache.append(example)
        sizes.append(sum(2 * level.numel() for level in example.view.maps))
        fits = sum(sizes) <= CACHE_BYTES
        while sum(sizes) > CACHE_BYTES and len(cache) > 1:
            cache.popleft(), sizes.popleft()
        return fits

    first = 0
    for example in track(waiting, 'Running the detector', count):
        first += 1
        if not admit(example):
            break
    for step in range(plan.steps):
        due = ((count - first) * (step + n) // plan.steps for n in (1, 0))
        for example in itertools.islice(waiting, next(due) - next(due)):
            admit(example)
        yield [cache[index] for index in torch.randint(len(cache), (plan.batch_size,)).tolist()]


def train_edge_head(
    head: EdgeHead, sources: Sequence[Source], plan: Schedule, each: Map = map
) -> dict[int, EdgeHead]:
    """Copies of ``head`` by step, each with a running average of its weights."""
    device, batches = head.moves.device, _batches(sources, plan, each)
    half = has_fast_bfloat16(device)
    dtype = torch.bfloat16 if half else torch.float32
    first = list(itertools.islice(batches, STATISTICS_BATCHES))
    for batch in first:
        head.observe([example.view_in(dtype) for example in batch])
    average, snapshots = copy.deepcopy(head.eval()).requires_grad_(False), {}
    optimizer = torch.optim.AdamW(
        head.train().parameters(), plan.lr, weight_decay=0.1, foreach=True
    )
    cycle = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, plan.lr, max(plan.steps, 20), pct_start=0.1
    )
    with progress_of('Training the edge head', plan.steps) as advance:
        for step, batch in enumerate(itertools.chain(first, batches), 1):
            with torch.autocast(device.type, torch.bfloat16, enabled=half):
                terms = [
                    head.losses(
                        head.matched(e.detections, e.truth), e.truth.bboxes, e.view_in(dtype)
                    )
                    for e in batch
                ]
            if not (loss := torch.cat(terms).mean()).isfinite():
                raise divergence("the edge head's loss")
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            cycle.step()
            for mean, parameter in zip(average.parameters(), head.parameters()):
                mean.lerp_(parameter.detach(), max(1 / step, 0.02))
            if step * _SNAPSHOTS % plan.steps < _SNAPSHOTS:
                snapshots[step] = copy.deepcopy(average)
            advance(f'loss {loss.item():.3f}')
    head.eval()
    return snapshots


def _z_score(gains: Tensor) -> float:
    return float(gains.mean() * len(gains) ** 0.5 / (gains.std() + 1e-12))


def _moving_pays(log_odds: Tensor, wanted: Tensor) -> bool:
    """Whether the head knows which way an edge is off, and following it does no harm.

    The first is asked of the likelihood, against its own mirror image: a few dozen images tell
    that far more surely than they tell a gain in AP.
    """
    shares = log_odds.softmax(-1)
    unsigned = (shares + shares.flip(-1)).clamp(min=1e-30).log()
    knows = offsets.log_likelihood(log_odds, wanted) - offsets.log_likelihood(unsigned, wanted)
    nearer = _z_score((wanted.abs() - (wanted - offsets.median(log_odds)).abs()).sum(1))
    return max(_z_score(knows.sum(1)), nearer) > 2 and nearer > -1


@torch.no_grad()
def choose_weights(
    head: EdgeHead, snapshots: dict[int, EdgeHead], held_out: Iterable[Example]
) -> EdgeReport:
    """Give ``head`` the snapshot that suits images which it never saw, and say if boxes move."""
    log_odds: dict[int, list[Tensor]] = {step: [] for step in snapshots}
    targets = [head.moves.new_zeros(0, 4).float()]
    for example in held_out:
        matches = head.matched(example.detections, example.truth)
        matches = matches[matches.scores >= head.score_thr]
        targets.append(offsets.offsets_to(matches.targets, matches.bboxes))
        view = example.view_in(torch.float32)
        for step, snapshot in snapshots.items():
            log_odds[step].append(snapshot.log_odds(matches, view))
    wanted, best, moves = torch.cat(targets), max(snapshots), False
    if len(wanted) >= _MIN_MATCHES:
        joined = {step: torch.cat(parts) for step, parts in log_odds.items()}
        best = max(joined, key=lambda step: offsets.log_likelihood(joined[step], wanted).mean())
        moves = _moving_pays(joined[best], wanted)
    head.load_state_dict(snapshots[best].state_dict())
    head.moves.fill_(moves)
    return EdgeReport(best, len(wanted), moves)
