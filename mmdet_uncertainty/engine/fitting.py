"""``fit``, step by step: split, train, tune the vote, calibrate, evaluate."""

import copy
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.registry import init_default_scope

from ..datasets.results import from_records
from ..errors import InputError
from ..evaluation.matching import MIN_SCORE
from ..evaluation.summary import summarise
from ..files import write_json, write_text
from ..models.variance import CALIBRATION_KEY, VoteSettings, final_head, voting_owners
from ..models.variance.vote import as_voting
from ..ops.voting_terms import NO_VOTE
from ..visualization.report import write_report
from . import run_config
from .calibrating import calibrate
from .loading import (
    RUN_CONFIG,
    RUN_METRICS,
    RUN_MODEL,
    apply_voting_hook,
    load_detector,
    load_weights,
    read_checkpoint,
    write_checkpoint,
)
from .predicting import Predictor, as_records
from .run_data import RunData
from .training import RESUME_FILE, train
from .tuning import cache_candidates, precision_after, tune_spread, tune_vote

_PLAN = 'log/plan.py'
_RESULTS, _REPORT = 'val_results.json', 'report.html'
Say = Callable[[str], None]


def refuse_used_folder(run: Path) -> None:
    """``fit`` writes these names, so they must not be someone's finished work."""
    unfinished = (run / _PLAN).is_file() and not (run / RUN_METRICS).exists()
    for name in () if unfinished else (RUN_METRICS, RUN_MODEL, RUN_CONFIG, 'labels', RESUME_FILE):
        if (run / name).exists():
            raise InputError(
                f'{run} already holds {name}. Choose another --work-dir, or add --overwrite.'
            )


def _check_model(cfg: Config, retrofit: Path | None) -> None:
    """Find a wrong config or checkpoint before any work, and before anything is overwritten."""
    init_default_scope(cfg.get('default_scope') or 'mmdet')
    try:
        model = MODELS.build(copy.deepcopy(cfg.model))  # detectors write into their config
    except (AssertionError, KeyError, TypeError) as error:
        raise InputError(f"The config's model does not build: {error}") from None
    apply_voting_hook(model, cfg)
    if retrofit:
        load_weights(model, read_checkpoint(retrofit)['state_dict'], retrofit)


def _start_run(run: Path, cfg: Config, data: RunData, overwrite: bool) -> None:
    """Write the splits and the plan. A resume file is kept only for the very same ones."""
    files = {_PLAN: cfg.pretty_text}
    for name, part in vars(data).items():
        files[f'labels/{name}.json'] = part.labels.as_json(image_dir=str(part.image_dir))
    same = all(
        (run / n).is_file() and (run / n).read_bytes() == t.encode() for n, t in files.items()
    )
    if (run / RESUME_FILE).exists() and not (same or overwrite):
        raise InputError(
            f'{run} holds an unfinished run with other data or settings. Repeat its command to '
            'resume it, choose another --work-dir, or add --overwrite.'
        )
    for name in (RUN_METRICS, RUN_MODEL, RUN_CONFIG, _RESULTS, _REPORT):
        (run / name).unlink(missing_ok=True)
    if overwrite:
        (run / RESUME_FILE).unlink(missing_ok=True)
    for name, text in files.items():
        write_text(run / name, text)


def _compare_votes(settings: VoteSettings, data: RunData, candidates: list[Any]) -> dict[str, Any]:
    """AP on val with plain NMS, and with the run's own suppression before and after the vote."""
    soft = 'NMS' if settings.method == 'hard' else 'soft-NMS'
    rows = {
        'NMS': dataclasses.replace(settings, method='hard', sigma_t=NO_VOTE),
        soft: dataclasses.replace(settings, sigma_t=NO_VOTE),
        f'{soft} and voting': settings,
    }
    return {
        name: precision_after(row, data.val, candidates).summary() for name, row in rows.items()
    }


def fit(
    cfg: Config,
    data: RunData,
    run: Path,
    say: Say,
    retrofit: Path | None = None,
    level: float | None = 0.9,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Fill ``run`` from a config that already points at ``run``'s labels. Returns its metrics."""
    _check_model(cfg, retrofit)
    _start_run(run, cfg, data, overwrite)
    learns = run_config.final_head_cfg(cfg.model).loss_bbox.get('objective') != 'distribution'
    trained = read_checkpoint(retrofit) if retrofit and not learns else train(cfg, run, say)
    weights = trained['state_dict']
    weights.pop(CALIBRATION_KEY, None)
    meta = dict(dataset_meta=cfg.test_dataloader.dataset.metainfo.to_dict())
    checkpoint, draft = dict(state_dict=weights, meta=meta), run / 'log' / RUN_MODEL
    write_checkpoint(draft, checkpoint)
    model = load_detector(run / _PLAN, draft)
    draft.unlink()

    metrics: dict[str, Any] = dict(images={k: len(v.labels.images) for k, v in vars(data).items()})
    owner, settings = voting_owners(model)[0], None
    if final_head(owner).has_nms:
        say('Choosing the vote’s settings.')
        own = VoteSettings.from_test_cfg(owner.test_cfg)
        start: Any = own or VoteSettings.from_test_cfg(as_voting(owner.test_cfg, method='gaussian'))
        cached = data.tune, cache_candidates(model, data.tune)
        settings = tune_spread(tune_vote(start, *cached), *cached)
        owner.test_cfg = as_voting(owner.test_cfg, **vars(settings))
        run_config.save_vote(cfg, settings)
    if level is not None:
        try:
            metrics['calibration'] = vars(
                calibrate(model, weights, data.calibrate, level, MIN_SCORE)
            )
        except InputError as error:  # the trained model is worth keeping all the same
            say(f'σ stays raw. {error} `mmdet-uncertainty calibrate` can do it later.')

    say('Evaluating.')
    if settings:
        candidates = cache_candidates(model, data.val)
        metrics |= dict(vote=vars(settings), comparison=_compare_votes(settings, data, candidates))
        detections = [model.apply_calibration(found) for found in settings.vote(candidates)]
    else:
        detections = Predictor(model).each_image(data.val)
    records = as_records(data.val.labels, detections)
    found = from_records(records, data.val.labels, run / _RESULTS)
    metrics |= summarise(data.val.labels, found)
    run_config.final_head_cfg(cfg.model).loss_bbox.pop('retrofit', None)
    cfg.load_from = None
    write_json(run / _RESULTS, records)
    write_report(run / _REPORT, data.val.labels, found, metrics, data.val.image_dir)
    write_text(run / RUN_CONFIG, cfg.pretty_text)
    write_checkpoint(run / RUN_MODEL, checkpoint)
    write_json(run / RUN_METRICS, metrics, indent=1)  # last: it marks the run as finished
    (run / RESUME_FILE).unlink(missing_ok=True)
    return metrics
