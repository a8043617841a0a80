"""``WithEdgeHead``: any detector that returns boxes, with an edge head after them."""

import contextlib
import logging
from collections.abc import Iterator

import torch
from mmdet.registry import MODELS
from mmdet.structures.bbox import get_box_tensor
from mmengine.logging import print_log
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ..config_tree import Node
from ..errors import InputError, reject_unknown
from .box_stage import box_stage
from .detector import DetectorWithStds, Samples
from .edges import EdgeHead, View, find_sources, watching
from .guards import Losses
from .mixin import combined
from .pipeline import Pipeline, Trace


@MODELS.register_module()
class WithEdgeHead(DetectorWithStds):
    """The stock detector itself, with its own keys and weights' names, and with ``edge_head``.

    Args:
        detector: the stock detector's type.
        edge_head: ``channels`` and ``score_thr``; see ``EdgeHead``.
        freeze_detector: train the edge head alone, on the detector that ``load_from`` gives.
            Otherwise both train side by side, and neither changes the other's gradients.
        options: the stock detector's.
    """

    backbone: nn.Module

    def __new__(cls, detector: str | type | None = None, **options: object) -> 'WithEdgeHead':
        stock = MODELS.get(detector) if isinstance(detector, str) else detector
        if not isinstance(stock, type) or issubclass(stock, WithEdgeHead):
            raise InputError(
                f"WithEdgeHead: detector is {detector!r}; give the stock detector's type, as in "
                'detector=_base_.model.type.'
            )
        return object.__new__(combined(WithEdgeHead, stock))

    def __init__(
        self,
        detector: str | type,
        edge_head: Node | None = None,
        freeze_detector: bool = True,
        **options: object,
    ) -> None:
        super().__init__(**options)
        if not (box_stage(self) and hasattr(self, 'backbone')):
            raise InputError(f'An edge head needs a box head, and {type(self).__name__} has none.')
        reject_unknown('edge_head', edge_head or {}, ('channels', 'score_thr'))
        self.freeze_detector = freeze_detector
        with torch.random.fork_rng(devices=[]):  # the detector trains as it would without us
            self.edge_head = EdgeHead(find_sources(self.backbone), **edge_head or {})

    def edges(self) -> EdgeHead | None:
        return self.edge_head if self.edge_head.batches_seen else None

    @contextlib.contextmanager
    def views_of(self, samples: Samples, rescale: bool) -> Iterator[list[View]]:
        views: list[View] = []
        with watching(self.backbone, self.edge_head.sources) as maps:
            yield views
        views += [View.of([m[n] for m in maps], s, rescale) for n, s in enumerate(samples)]

    def trained_alone(self) -> nn.Module | None:
        return self.edge_head if self.freeze_detector else super().trained_alone()

    def unguarded_loss(self, images: Tensor, samples: Samples, **options: object) -> Losses:
        if self.freeze_detector:
            self.check_trained()
        losses = {} if self.freeze_detector else super().unguarded_loss(images, samples, **options)
        batch, views = self._as_at_test_time(images, samples)
        self.edge_head.observe(views)
        terms = []
        for sample, detections, view in zip(samples, batch, views):
            boxes = get_box_tensor(sample.gt_instances.bboxes)
            truth = InstanceData(bboxes=boxes, labels=sample.gt_instances.labels)
            terms.append(
                self.edge_head.losses(self.edge_head.matched(detections, truth), boxes, view)
            )
        # A batch with no objects must touch every layer too, or DDP hangs.
        touched = sum(0 * parameter.sum() for parameter in self.edge_head.parameters())
        edges = torch.cat(terms)
        return losses | dict(loss_edges=touched + edges.sum() / max(len(edges), 1))

    @torch.no_grad()
    def _as_at_test_time(
        self, images: Tensor, samples: Samples
    ) -> tuple[list[InstanceData], list[View]]:
        """The final boxes and the maps of a training batch, whose images count as the originals."""
        samples, trace = [sample.new() for sample in samples], Trace()
        training = self.training or self.edge_head.training
        for sample in samples:
            plain = dict(scale_factor=(1.0, 1.0), border=(0, 0, 0, 0), pad_param=(0, 0, 0, 0))
            sample.set_metainfo(dict(plain, ori_shape=sample.img_shape[:2]))
        self.eval()
        self.predict(images, samples, pipeline=Pipeline(self.suppression(), trace=trace))
        self.train(training)
        return trace.selected, trace.views

    def _load_from_state_dict(self, weights: dict[str, Tensor], prefix: str, *args: object) -> None:  # type: ignore[override]
        super()._load_from_state_dict(weights, prefix, *args)  # type: ignore[arg-type]
        own = self.edge_head.state_dict(prefix=f'{prefix}edge_head.')
        if not own.keys() <= weights.keys():
            self.edge_head.batches_seen.zero_()
            weights.pop(f'{prefix}edge_head.batches_seen', None)
            message = 'The checkpoint has no edge head: boxes stay as they are until it is trained.'
            print_log(message, 'current', logging.WARNING)
