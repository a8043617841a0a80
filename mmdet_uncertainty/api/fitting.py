"""``fit``, step by step: plan, train the detector, train the edge head, calibrate, evaluate."""

import contextlib
import dataclasses
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from mmdet.models import BaseDetector
from mmengine.config import Config
from mmengine.dist import get_world_size, is_main_process

from ..calibration import Targets
from ..compat.distributed import process_group
from ..config_tree import final_test_cfg, type_name
from ..datasets.generated import generate_folder
from ..datasets.identity import marks_of, split
from ..engine.comparing import Comparison
from ..engine.edge_training import EdgeReport, choose_weights, examples_of, train_edge_head
from ..engine.inference import Inference
from ..engine.training import RESUME_FILE, TRAINED_FILE, train
from ..engine.tuning import calibrate_model, candidates_of, tune_spread
from ..errors import InputError
from ..files import PathLike, Record, write_text
from ..models.detector import CALIBRATION_KEY
from ..models.suppression import VoteSettings
from ..ops.calibration import Calibration, fingerprint
from ..progress import say, track
from ..runs.checkpoints import Checkpoint, read_checkpoint
from ..runs.config import RUN_DIR, Overrides, parse_overrides, portable_text, read_config
from ..runs.detector import choose_device, detector_from
from ..runs.folder import CONFIG, LABELS, MODEL, RunFolder
from ..runs.scoring import write_scores
from ..runs.splits import PROMISE_SHARE
from .planning import Plan, Request, make_plan

_PLAN, _START = 'plan.py', 'start.pth'


@dataclasses.dataclass(frozen=True)
class FitResult:
    """A finished run. It serves wherever the run's path does."""

    work_dir: Path
    metrics: Record = dataclasses.field(default_factory=dict)
    """The content of metrics.json. Under ``torchrun``, only the first process has it."""
    edge_head: EdgeReport | None = None
    calibration: Calibration | None = None

    @property
    def ap(self) -> float | None:
        """On val, from 0 to 100."""
        return self.metrics.get('AP')

    @property
    def comparison(self) -> Comparison:
        """AP after each stage. The last row is the run's own."""
        return self.metrics.get('comparison', {})

    def __fspath__(self) -> str:
        return str(self.work_dir)


def _write_plan(plan: Plan, folder: Path, overwrite: bool) -> None:
    """Training that is under way is kept only for the very same settings and images."""
    start = plan.start and fingerprint(plan.start.weights)
    about = f'# Processes: {get_world_size()}. First weights: {start}.\n'
    files = {_PLAN: portable_text(plan.training or plan.final) + about}
    for name, labels in vars(plan.data).items():
        image_dir = plan.image_dirs[name].replace(RUN_DIR, '..')
        files[f'{LABELS}/{name}.json'] = labels.as_json(image_dir=image_dir)
    stored = {name: (folder / name).is_file() and (folder / name).read_bytes() for name in files}
    if stored != {name: text.encode() for name, text in files.items()}:
        for file in (folder / RESUME_FILE, folder / TRAINED_FILE):
            if file.exists() and not overwrite:
                raise InputError(
                    f'{folder.parent} holds an unfinished run with other data or settings. Repeat '
                    'its command to resume it, choose another --work-dir, or add --overwrite.'
                )
            file.unlink(missing_ok=True)
        shutil.rmtree(folder / 'log', ignore_errors=True)
    for name, text in files.items():
        write_text(folder / name, text)


def _add_edge_head(model: BaseDetector, plan: Plan) -> EdgeReport:
    assert plan.edges
    # A network that trained in bfloat16 is known to run in it.
    fast = type_name(model.cfg.optim_wrapper) == 'BFloat16OptimWrapper'
    inference = Inference(model, fast)
    sources = examples_of(inference, plan.data.train)
    snapshots = train_edge_head(model.edge_head, sources, plan.edges, inference.map)
    held_out = examples_of(Inference(model), plan.data.tune)
    examples = (example() for example in track(held_out, 'Choosing its weights', len(held_out)))
    return choose_weights(model.edge_head, snapshots, examples)


def _calibrate(model: BaseDetector, trained: Checkpoint, plan: Plan, targets: Targets) -> str:
    """Returns why a promise was refused, if it was. The trained model is worth keeping anyway."""
    data, refusal = plan.data, ''
    if targets.recall:
        own, scaling = split(data.calibrate, round(PROMISE_SHARE * len(data.calibrate.images)))
        try:
            calibrate_model(model, trained.weights, own, targets, [scaling, data.tune])
            return ''
        except InputError as error:
            refusal = str(error)
    try:
        calibrate_model(model, trained.weights, data.calibrate, Targets(targets.level))
    except InputError as error:
        say(f'σ stays raw. {error} `mmdet-uncertainty calibrate` can do it later.')
    return refusal


def _finish(
    plan: Plan, trained: Checkpoint, folder: Path, device: torch.device, targets: Targets | None
) -> tuple[FitResult, str]:
    """Also returns why a promise was refused, if it was."""
    data, cfg = plan.data, Config(plan.final.to_dict())
    weights = trained.weights
    weights.pop(CALIBRATION_KEY, None)
    meta = dict(
        dataset_meta=cfg.test_dataloader.dataset.metainfo.to_dict(),
        trained_on=' '.join(sorted(plan.seen | marks_of(data.train))),
        tuned_on=' '.join(sorted(marks_of(data.tune))),
    )
    checkpoint, report = Checkpoint(weights, meta), None
    about: Record = dict(images={name: len(part.images) for name, part in vars(data).items()})
    torch.manual_seed(cfg.randomness.seed)
    model = detector_from(cfg, checkpoint, device)
    nms = final_test_cfg(cfg.model).get('nms') or {}
    if plan.edges:
        report = _add_edge_head(model, plan)
        weights.update(
            (k, v.cpu()) for k, v in model.edge_head.state_dict(prefix='edge_head.').items()
        )
        about['edge_head'] = vars(report)
    elif isinstance(vote := model.suppression(), VoteSettings) and 'spread_weight' not in nms:
        tuned = tune_spread(vote, data.tune, candidates_of(model, data.tune))
        nms['spread_weight'] = tuned.spread_weight

    # From here on, the model is the one that the run's files give.
    write_text(folder / CONFIG, portable_text(cfg))
    model = detector_from(read_config(folder / CONFIG), checkpoint, device)
    if isinstance(vote := model.suppression(), VoteSettings):
        about['vote'] = vars(vote)
    refusal = _calibrate(model, checkpoint, plan, targets) if targets else ''
    checkpoint.write(folder / MODEL)
    metrics = write_scores(folder, model, data.val, about)
    return FitResult(folder, metrics, report, model.calibration), refusal


def fit(
    data: PathLike | None = None,
    *,
    work_dir: PathLike,
    config: PathLike | None = None,
    retrofit: PathLike | None = None,
    init: PathLike | None = None,
    holdout: PathLike | None = None,
    images: PathLike | None = None,
    iterations: int | None = None,
    batch_size: int | None = None,
    image_size: int | None = None,
    lr: float | None = None,
    level: float = 0.9,
    recall: float | None = None,
    min_size: float = 0,
    no_calibrate: bool = False,
    no_edge_head: bool = False,
    soft_nms: bool = False,
    seed: int = 0,
    device: str | None = None,
    overwrite: bool = False,
    cfg_options: Sequence[str] | Overrides = (),
) -> FitResult:
    """Train a detector with error bars and an edge head, calibrate it and evaluate it.

    Args:
        data: a COCO, YOLO or Pascal VOC data set. By default, generated images.
        work_dir: gets the run. An interrupted one resumes when the call is repeated.
        config: a config file, a shipped one's name, or a run.
        retrofit: a run or a checkpoint, whose detector stays as it is.
        init: a run or a checkpoint to fine-tune, also on other classes.
        holdout: labels of unseen images to tune and calibrate on.
        images: the images' folder, where the labels do not tell.
        iterations: training steps.
        batch_size: images in a step, for each process.
        image_size: the longer side, in pixels, at which the network sees an image.
        lr: the peak learning rate.
        level: the coverage to calibrate for.
        recall: also promise this, as ``calibrate`` does. More images are held out for it. If it
            is out of reach, the run is saved without a promise, and ``InputError`` is raised.
        min_size: that promise leaves out objects with a shorter side, in pixels.
        no_calibrate: leave σ raw.
        no_edge_head: leave the edge head out; σ then comes from ``KLLoss``.
        soft_nms: replace the config's suppression with gaussian soft-NMS.
        seed: of the training. The splits are always the same.
        device: by default a GPU, if there is one.
        overwrite: replace the run in ``work_dir``, once the new one is whole.
        cfg_options: ``KEY=VALUE`` words, or a dictionary, that change the config.
    """
    targets = Targets(level, recall=recall, min_size=min_size)
    if recall and no_calibrate:
        raise InputError('--recall needs a calibration. Leave out --no-calibrate.')
    run, place = RunFolder(Path(work_dir).resolve()), choose_device(device)
    if retrofit and Path(retrofit).resolve() in (run.path, run.path / MODEL):
        raise InputError(f'{retrofit} is in --work-dir, and would be overwritten. Use another.')
    with contextlib.ExitStack() as stack:
        with process_group(place):
            if leads := is_main_process():
                stack.enter_context(run.locked())
                if not overwrite:
                    run.refuse_if_used()
            folder = (
                run.unfinished
                if leads
                else Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
            )
            request = Request(
                Path(data or folder / 'generated'), not data, config, retrofit, init,
                Path(holdout) if holdout else None, Path(images) if images else None, iterations,
                batch_size, image_size, lr, not no_edge_head, soft_nms, seed,
                parse_overrides(cfg_options), recall,
            )  # fmt: skip
            if request.generated:
                say('Generating images whose true uncertainty is known.')
                generate_folder(request.data)
            plan = make_plan(request, folder)
            _write_plan(plan, folder, overwrite)
            if plan.training and plan.start:
                Checkpoint(plan.start.weights).write(folder / _START)
            if plan.training:
                train(
                    read_config(folder / _PLAN),
                    folder,
                    place,
                    folder / _START if plan.start else None,
                )
        if not leads:
            return FitResult(run.path)
        trained = read_checkpoint(folder / TRAINED_FILE) if plan.training else plan.start
        assert trained
        result, refusal = _finish(plan, trained, folder, place, None if no_calibrate else targets)
        for name in (_PLAN, _START, RESUME_FILE, TRAINED_FILE):
            (folder / name).unlink(missing_ok=True)
        run.commit(folder)
    if refusal:
        raise InputError(
            f'{refusal} The run in {work_dir} is whole, but has no promise; `mmdet-uncertainty '
            'calibrate RUN LABELS --recall` makes one.'
        )
    return dataclasses.replace(result, work_dir=run.path)
