"""Everything that ``evaluate`` says about COCO results, as data and as table rows."""

from collections.abc import Sequence

from ..datasets.labels import Labels
from ..datasets.results import Results
from ..files import Record
from ..progress import percent
from .average_precision import SIZES, AveragePrecision
from .controls import CONTROLS
from .masks import mask_precision
from .matching import MIN_SCORE, pair_up
from .scores import LEVELS, MIN_PAIRS, score_uncertainty

_TITLES = dict(
    nll='Negative log-likelihood ↓',
    crps='CRPS, px ↓',
    calibration_error='Calibration error ↓',
    rank_correlation='Rank correlation of σ with error ↑',
    relative_rank_correlation='The same, both over box side ↑',
    ause='Area under sparsification error ↓',
    width_at_equal_coverage='Band width at equal box coverage, px ↓',
    box_coverage='Boxes between inner and outer',
    box_width='Their band width, px',
)


def summarise(
    labels: Labels,
    results: Results,
    min_score: float = MIN_SCORE,
    levels: Sequence[float] = LEVELS,
) -> Record:
    """COCO AP from 0 to 100, and under ``uncertainty`` the scores of σ if there is one."""
    precision = AveragePrecision(labels, results)
    summary: Record = precision.summary()
    for name, areas in SIZES.items():
        summary[f'AP_{name}'] = AveragePrecision(labels, results, areas).summary()['AP']
    if summary['AP'] is not None:
        summary['AP_by_iou'] = precision.by_threshold().tolist()
    if results.masks is not None and (masks := mask_precision(labels, results)):
        summary['masks'] = masks
    if results.stds is not None:
        scores = score_uncertainty(labels, pair_up(labels, results, min_score), levels)
        summary['uncertainty'] = dict(min_score=min_score, **scores)
    return summary


def describe_matches(scores: Record) -> str:
    state = f'calibrated at {percent(scores["coverage_level"])}' if scores['calibrated'] else 'raw'
    text = (
        f'σ is {state}; {scores["matches"]} matched detections score {scores["min_score"]} or more'
    )
    return text + ('.' if 'model' in scores else f', and it takes {MIN_PAIRS} to judge it.')


def score_rows(scores: Record) -> list[list[str]]:
    """Title, the model's score and each control's, each with its 95% interval."""

    def cell(score: dict[str, float] | None) -> str:
        return '{value:.3f} ({low:.3f} to {high:.3f})'.format(**score) if score else ''

    def title(key: str) -> str:
        _, kind, level = (key + '__').split('_')[:3]
        unit = ', px' if kind == 'width' else ''
        return _TITLES.get(key, f'Edge {kind} at {level}%{unit}')

    return [
        [title(key), cell(score), *(cell(scores[name].get(key)) for name in CONTROLS)]
        for key, score in scores.get('model', {}).items()
    ]
