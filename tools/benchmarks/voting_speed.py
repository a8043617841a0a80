"""Time gaussian soft-NMS with voting beside its peers, on one thread.

On a CPU it needs a compiled mmcv. With a GPU, each cell is a batch of 8 there, beside torchvision's
NMS. RUNS are folders of `fit`, whose own candidates are timed too.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import common
import mmcv._ext
import torch
import torchvision
from mmcv.ops import batched_nms
from torch import Tensor

from mmdet_uncertainty import ops
from mmdet_uncertainty.datasets.folder import open_labelled_images
from mmdet_uncertainty.engine.tuning import candidates_of
from mmdet_uncertainty.runs.detector import load_detector

MIN_SCORE, SIGMA, SIGMA_T = 0.05, 0.5, 0.02
ON_GPU = torch.cuda.is_available()
PEERS = ('plain NMS',) if ON_GPU else ('plain NMS', 'mmcv soft-NMS', 'plain loop')
Image = tuple[Tensor, ...]


def generated(count: int, classes: int, per_object: int) -> Image:
    """Jittered copies of objects in a 1333×800 image."""
    generator = torch.Generator().manual_seed(count + classes)
    uniform = functools.partial(torch.rand, generator=generator)
    objects = max(count // per_object, 1)
    size = 24 * 10 ** uniform(objects, 1) * (0.7 + 0.6 * uniform(objects, 2))
    start = uniform(objects, 2) * (torch.tensor([1333, 800]) - size)
    owner = (objects * uniform(count)).long()
    jitter = 0.3 * (uniform(count, 4) - 0.5) * size[owner].repeat(1, 2)
    boxes = torch.cat([start, start + size], dim=1)[owner] + jitter
    scores = MIN_SCORE + (1 - MIN_SCORE) * uniform(count) ** 3
    return boxes, scores, 0.02 + 0.1 * uniform(count, 4), (classes * uniform(objects)).long()[owner]


def inputs(runs: list[Path]) -> Iterator[tuple[dict[str, Any], Image]]:
    for run in runs:
        model = load_detector(run, device='cpu')
        densest = max(candidates_of(model, open_labelled_images(run / 'labels/tune.json')), key=len)
        image = (
            densest.bboxes,
            densest.scores,
            densest.bbox_stds / ops.edge_sides(densest.bboxes),
            densest.labels,
        )
        yield dict(input=run.name, candidates=len(densest), classes=len(model.categories)), image
    for count, classes, (layout, per_object) in itertools.product(
        (100, 1000, 5000, 10_000, 100_000),
        (1, 80, 1203)[: 3 - ON_GPU],
        dict(sparse=5, crowded=50).items(),
    ):
        yield (
            dict(input=layout, candidates=count, classes=classes),
            generated(count, classes, per_object),
        )


def plain_loop(boxes: Tensor, scores: Tensor, stds: Tensor, labels: Tensor, top: int) -> Tensor:
    """The paper's algorithm, one vectorised step for each pick. It too stops after ``top``."""
    entrants = scores >= MIN_SCORE
    live, weights, picks = scores * entrants, entrants[:, None] / stds**2, []
    while len(picks) < top and live[best := live.argmax()] >= MIN_SCORE:
        iou = torchvision.ops.box_iou(boxes[best, None], boxes)[0] * (labels == labels[best])
        votes = (torch.exp(-((1 - iou) ** 2) / SIGMA_T) * (iou > 0))[:, None] * weights
        picks.append(torch.cat([(votes * boxes).sum(0) / votes.sum(0), live[best, None]]))
        live = live * torch.exp(-(iou**2) / SIGMA)
        live[best] = 0
    return torch.stack(picks)


def check(image: Image, top: int) -> None:
    """Our picks are the plain loop's, and with no vote they are torchvision's and mmcv's."""
    boxes, scores, _, labels = image
    vote = functools.partial(ops.var_voting_nms, *image, min_score=MIN_SCORE, max_num=top)
    ours, loop = vote(), plain_loop(*image, top)
    torch.testing.assert_close(ours.scores, loop[:, 4])
    # Rounding may swap two picks of nearly one score.
    assert (
        torch.cdist(ours.boxes, loop[:, :4], p=float('inf')).amin(1).lt(0.01).float().mean() > 0.99
    )
    if len(boxes) <= 10_000:
        exact = boxes.double(), scores.double()  # offsets by class cost the peers precision
        hard = scores[torchvision.ops.batched_nms(*exact, labels, 0.5)]
        torch.testing.assert_close(vote(method='hard').scores, hard[hard >= MIN_SCORE][:top])
    if len(boxes) <= 10_000 and not ON_GPU:
        soft = batched_nms(boxes, scores, labels, soft_nms(split_thr=0), class_agnostic=True)[0][
            :top, 4
        ]
        torch.testing.assert_close(ours.scores, soft[: len(ours.scores)], atol=1e-4, rtol=0)


def soft_nms(**options: Any) -> dict[str, Any]:
    return dict(type='soft_nms', method='gaussian', sigma=SIGMA, min_score=MIN_SCORE, **options)


def contenders(batch: list[Image], top: int) -> dict[str, Callable[[], Any]]:
    def each(call: Callable[..., Any]) -> Callable[[], Any]:
        return lambda: [call(*image) for image in batch]

    hard = dict(type='nms', iou_threshold=0.5)
    calls = {
        'ours': lambda: ops.var_voting_nms_batch(batch, min_score=MIN_SCORE, max_num=top),
        'torchvision NMS': each(lambda b, s, _, c: torchvision.ops.batched_nms(b, s, c, 0.5)[:top]),
        'mmcv NMS': each(lambda b, s, _, c: batched_nms(b, s, c, hard)[1][:top]),
        'mmcv soft-NMS': each(lambda b, s, _, c: batched_nms(b, s, c, soft_nms())[1][:top]),
        'plain loop': each(functools.partial(plain_loop, top=top)),
    }
    return dict(list(calls.items())[:2]) if ON_GPU else calls


def main() -> None:
    parser = common.parser(__doc__, data=False)
    parser.add_argument('runs', nargs='*', type=Path, metavar='RUNS')
    args = parser.parse_args()
    if mmcv._ext.__file__.endswith('.py') and not ON_GPU:
        raise SystemExit('The peers include compiled mmcv, and this is mmcv-lite.')
    torch.set_num_threads(1)
    device, images = ('cuda', 8) if ON_GPU else ('cpu', 1)
    cells = []
    for about, image in inputs(args.runs):
        image = tuple(field.to(device) for field in image)
        for top in (100, 1000):
            check(image, 100 if ON_GPU else top)
            calls = contenders([image] * images, top)
            # These peers cannot stop early, so their time for the top 100 stands for both.
            if top == 1000 and about['candidates'] > 10_000 and not ON_GPU:
                calls = {name: calls[name] for name in ('ours', 'plain loop')}
            earlier = cells[-1]['ms'] if top == 1000 else {}
            ms = earlier | {k: 1e3 * v for k, v in common.interleaved(calls, 41, 0.3).items()}
            ms['plain NMS'] = min(ms['torchvision NMS'], ms.get('mmcv NMS', float('inf')))
            cells.append(dict(about, top=top, ms=ms))

    def ratio(cell: Any, peer: str) -> str:
        value = cell['ms'][peer] / cell['ms']['ours']
        return f'{value:,.{int(value < 10)}f}×'

    rows = [
        (
            f'{a["candidates"]:,}',
            a['classes'],
            a['input'],
            f'{a["ms"]["ours"]:.3f}',
            *(ratio(a, peer) for peer in PEERS),
            ratio(b, PEERS[0]),
        )
        for a, b in zip(cells[::2], cells[1::2])
    ]
    header = ('candidates', 'classes', 'input', 'ours, ms', *PEERS, 'plain NMS, top 1,000')
    common.publish(f'voting-speed-{device}', cells, header, rows)


if __name__ == '__main__':
    main()
