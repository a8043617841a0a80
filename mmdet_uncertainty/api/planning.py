"""The first half of ``fit``: from its options to a config and splits, with nothing trained yet."""

import dataclasses
from pathlib import Path

import torch
from mmengine.config import Config
from mmengine.dist import get_world_size

from ..calibration.recall import check_images
from ..config_tree import final_head_cfg, type_name
from ..datasets.identity import without
from ..engine.edge_training import Schedule, usual_steps
from ..errors import InputError, check_range
from ..files import PathLike
from ..models.box_stage import variance_head
from ..models.detector import CALIBRATION_KEY
from ..progress import say
from ..runs import plan, schedule
from ..runs.checkpoints import Checkpoint, read_checkpoint
from ..runs.config import RUN_DIR, Overrides, apply_overrides, check_overrides_hold, read_config
from ..runs.detector import build_detector, class_names, detector_from, trained_on
from ..runs.folder import CONFIG, MODEL, model_files
from ..runs.splits import PROMISE_SHARE, RunData, categories_of, open_data, open_holdout, split_data
from ..shipped import find_config

_DEFAULT_PASSES = 12


@dataclasses.dataclass(frozen=True)
class Request:
    """Those options of ``fit`` that decide what is trained."""

    data: Path
    generated: bool
    config: PathLike | None
    retrofit: PathLike | None
    init: PathLike | None
    holdout: Path | None
    images: Path | None
    iterations: int | None
    batch_size: int | None
    image_size: int | None
    lr: float | None
    edge_head: bool
    soft_nms: bool
    seed: int
    overrides: Overrides
    recall: float | None

    def __post_init__(self) -> None:
        check_range('--iterations', self.iterations, 1, 10**9)
        check_range('--batch-size', self.batch_size, 1, 10**6)
        check_range('--image-size', self.image_size, 32, 10_000)
        check_range('--lr', self.lr, 1e-12, 100)
        check_range('--seed', self.seed, 0, 2**32 - 1)
        if self.retrofit and self.init:
            raise InputError('--retrofit freezes a detector, and --init trains one. Choose one.')
        if self.retrofit and (self.generated or not (self.config or Path(self.retrofit).is_dir())):
            raise InputError("--retrofit needs DATA, and the checkpoint's own --config.")


@dataclasses.dataclass(frozen=True)
class Plan:
    training: Config | None
    """For the Runner, unless only the edge head learns."""
    final: Config
    """What the run keeps."""
    data: RunData
    image_dirs: dict[str, str]
    start: Checkpoint | None
    seen: set[str]
    """Marks of the images that ``start`` was trained on."""
    edges: Schedule | None


def _config_of(request: Request) -> Config:
    start, name = request.retrofit or request.init, request.config
    if not name and start and (Path(start).is_dir() or Path(start).with_name(CONFIG).is_file()):
        name = start if Path(start).is_dir() else Path(start).with_name(CONFIG)
    name = name or ('quickstart/demo' if request.generated else 'quickstart/gfl')
    path = model_files(name)[0] if Path(name).is_dir() else find_config(name)
    if not start and path.with_name(MODEL).exists():
        say(
            f'Training from scratch. To start from the weights in {path.parent}, give it as --init.'
        )
    cfg = read_config(path)
    for key in ('train_dataloader', 'train_cfg', 'optim_wrapper'):
        if not cfg.get(key):
            raise InputError(f'{path} has no `{key}`. Give the config that trains the detector.')
    return cfg


def _with_variance(cfg: Config, request: Request) -> Config:
    """With ``KLLoss`` and the vote, or as it is where the edge head can do without."""
    swapped, votes = cfg, False
    if not (request.retrofit and request.edge_head):
        try:
            swapped = plan.with_kl_loss(cfg, retrofit=bool(request.retrofit))
            votes = getattr(variance_head(build_detector(swapped)), 'has_nms', False)
        except InputError:
            if not request.edge_head:
                raise
            swapped = cfg  # if the fault is not the swap's, it comes up again
    plan.use_suppression(swapped, votes, request.soft_nms)
    return swapped


def _fitting_part(start: Checkpoint, cfg: Config) -> Checkpoint:
    """For fine-tuning: without the layers whose shape differs, as it does with other classes."""
    own = build_detector(cfg).state_dict()
    weights = {k: v for k, v in start.weights.items() if k in own and own[k].shape == v.shape}
    if sum(map(torch.numel, weights.values())) < sum(map(torch.numel, own.values())) / 2:
        raise InputError(f'{start.source} has the weights of another network. Give its --config.')
    if anew := sorted({name.rpartition('.')[0] for name in own.keys() - weights.keys()}):
        say(f'These layers start anew: {", ".join(anew[:6])}{", ..." * (len(anew) > 6)}.')
    return dataclasses.replace(start, weights=weights)


def _start_of(source: PathLike | None) -> Checkpoint | None:
    if not source:
        return None
    start = read_checkpoint(model_files(source)[1] if Path(source).is_dir() else source)
    for name in [n for n in start.weights if n == CALIBRATION_KEY or n.startswith('edge_head.')]:
        del start.weights[name]
    return start


def _data_of(request: Request, cfg: Config, start: Checkpoint | None) -> tuple[RunData, set[str]]:
    train, val = open_data(request.data, request.images)
    classes = class_names(cfg, start) if start else None
    categories = categories_of(train, classes, fixed=bool(request.retrofit))
    seen = set().union(*(trained_on(cfg, start, part) for part in (train, val) if start and part))
    # A run of ours says which images it left out. Any other checkpoint may have seen them all.
    spare = len(without(train, seen).images) if start and start.marks('trained_on') else 0
    train_is_seen = bool(request.retrofit) and spare < min(0.1 * len(train.images), 1000)
    held = open_holdout(request.holdout, request.images) if request.holdout else None
    data = split_data(train, val, held, categories, seen, train_is_seen, request.recall)
    if request.recall:
        check_images(request.recall, round(PROMISE_SHARE * len(data.calibrate.images)))
    sizes = ', '.join(f'{name} {len(part.images)}' for name, part in vars(data).items())
    say(f'Classes: {len(categories)}. Images: {sizes}.')
    if val and len(data.val.images) < len(val.images):
        share = f'{len(data.val.images)} of the {len(val.images)} val images'
        say(f'The figures cover {share}: those that labels/val.json lists in the run.')
    return data, seen


def _set_schedule(cfg: Config, request: Request, images: int) -> None:
    if request.retrofit:
        schedule.use_retrofit_schedule(cfg)
        apply_overrides(cfg, request.overrides)
    if request.batch_size:
        cfg.train_dataloader.batch_size = request.batch_size
    if request.lr:
        schedule.set_learning_rate(cfg, request.lr)
    own_length = any(key.startswith('train_cfg.') for key in request.overrides)
    if request.iterations:
        schedule.set_iterations(cfg, request.iterations)
    elif not (request.generated or request.config or request.retrofit or own_length):
        # The quick start's schedule is for a few hundred images.
        steps = _DEFAULT_PASSES * images // (cfg.train_dataloader.batch_size * get_world_size())
        if steps > cfg.train_cfg.get('max_iters', steps):
            schedule.set_iterations(cfg, steps)


def make_plan(request: Request, folder: Path) -> Plan:
    """``folder`` is where the run grows. A wrong config, checkpoint or label is found here."""
    cfg, start = _config_of(request), _start_of(request.retrofit or request.init)
    apply_overrides(cfg, request.overrides)
    edge_options = plan.take_off_edge_head(cfg.model)
    data, seen = _data_of(request, cfg, start)
    homes = {name: Path(part.image_dir) for name, part in vars(data).items()}
    image_dirs = {
        name: f'{RUN_DIR}/{home.relative_to(folder).as_posix()}'
        if request.generated and home.is_relative_to(folder)
        else str(home)
        for name, home in homes.items()
    }
    if request.image_size:
        plan.use_image_size(cfg, request.image_size)
    plan.use_data(cfg, data, image_dirs)
    if not any(key.endswith('max_per_img') for key in request.overrides):
        plan.raise_cap(cfg.model, data)
    cfg = _with_variance(cfg, request)
    cfg.randomness = dict(cfg.get('randomness') or {}, seed=request.seed)

    steps = usual_steps(len(data.train.images))
    edges = Schedule(min(request.iterations or steps, steps))
    loss = (final_head_cfg(cfg.model) or {}).get('loss_bbox') or {}
    trains = not (
        request.retrofit and (request.edge_head or loss.get('objective') == 'distribution')
    )
    if trains:
        _set_schedule(cfg, request, len(data.train.images))
        if plan.wants_masks(cfg) and not all(a.get('segmentation') for a in data.train.annotations):
            raise InputError(
                f'The config learns masks, and {data.train.source} lacks some. Add them.'
            )
    else:
        given = dict(
            steps=request.iterations or steps, batch_size=request.batch_size, lr=request.lr
        )
        edges = Schedule(**{name: value for name, value in given.items() if value})  # type: ignore[arg-type]
        for key in request.overrides:
            if key.startswith(('train_', 'optim_wrapper', 'param_scheduler')):
                raise InputError(
                    f'--cfg-options: {key} changes nothing in a retrofit. Leave it out.'
                )
    if start:
        schedule.skip_pretrained(cfg)
        cfg.load_from = None
    final = plan.with_edge_head(cfg, edge_options) if request.edge_head else Config(cfg.to_dict())
    check_overrides_hold(
        final, {k: v for k, v in request.overrides.items() if not k.endswith('.type')}
    )
    final.load_from = None
    if type_name(loss) == 'KLLoss':
        final_head_cfg(final.model).loss_bbox.pop('retrofit', None)  # type: ignore[union-attr]
    if start and request.retrofit:
        detector_from(final, start, torch.device('cpu'))
    else:
        build_detector(final)
        start = start and _fitting_part(start, cfg)
    edge_plan = edges if request.edge_head else None
    return Plan(cfg if trains else None, final, data, image_dirs, start, seen, edge_plan)
