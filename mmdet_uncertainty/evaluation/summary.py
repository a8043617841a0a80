"""Everything that ``evaluate`` says about COCO results, as data and as table rows."""

from collections.abc import Sequence

from ..datasets.labels import Labels
from ..datasets.results import Results
from ..files import Record
from ..progress import percent
from .average_precision import SIZES, AveragePrecision
from .chances import score_chances
from .controls import CONTROLS
from .covers import score_covers
from .masks import mask_precision
from .matching import MIN_SCORE, pair_up
from .scores import LEVELS, MIN_PAIRS, score_uncertainty

# Each score's title, and what it means.
_SCORES = dict(
    nll=('Negative log-likelihood ↓', 'How surprising the errors are, given σ and its shape.'),
    crps=('CRPS, px ↓', 'Like the mean error, but with credit for saying how sure an edge is.'),
    calibration_error=(
        'Calibration error ↓',
        'The mean gap between the promised and the observed share of edges; 0.04 is 4 points.',
    ),
    rank_correlation=(
        'Rank correlation of σ with error ↑',
        'Whether a larger σ goes with a larger error: 0 is not at all, and 1 always.',
    ),
    relative_rank_correlation=(
        'The same, both over box side ↑',
        'What is left of it once the size of the box is taken out.',
    ),
    ause=(
        'Area under sparsification error ↓',
        'What is lost by dropping the edges with the largest σ, and not the worst ones.',
    ),
    edge_coverage=('Edge coverage at {}%', 'The share of single edges within their {}% interval.'),
    edge_width=('Edge width at {}%, px', 'The mean width of that interval.'),
    width_at_equal_coverage=(
        'Band width at equal box coverage, px ↓',
        'How wide the bars must be to keep the promise exactly; the fairest comparison.',
    ),
    box_coverage=('Boxes between inner and outer', 'The share that is promised, as observed.'),
    box_width=('Their band width, px', 'The mean distance from the inner to the outer box.'),
)
CHANCE_SCORES = dict(
    ece=(
        'Expected calibration error ↓',
        'The mean gap between the stated chance and how often such detections are real.',
    ),
    ece_from_min_score=('The same, for the surer ones ↓', 'Without the many that score little.'),
    laece=(
        'LaECE ↓',
        'The gap to precision times IoU, by class. A true chance is higher, since no box is exact.',
    ),
    brier=('Brier score ↓', 'The mean squared gap between the chance and the outcome.'),
)


def summarise(
    labels: Labels,
    results: Results,
    min_score: float = MIN_SCORE,
    levels: Sequence[float] = LEVELS,
) -> Record:
    """COCO AP from 0 to 100, and the scores of ``chances``, ``covers`` and ``uncertainty``."""
    precision = AveragePrecision(labels, results)
    summary: Record = precision.summary()
    for name, areas in SIZES.items():
        summary[f'AP_{name}'] = AveragePrecision(labels, results, areas).summary()['AP']
    if summary['AP'] is not None:
        summary['AP_by_iou'] = precision.by_threshold().tolist()
    summary['classes'] = {labels.class_names[c]: v.mean() for c, v in precision.by_class().items()}
    summary['chances'] = score_chances(labels, results, min_score)
    if results.recall_level:
        summary['covers'] = score_covers(labels, results)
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
    """Title, meaning, the model's score and each control's, each with its 95% interval."""

    def cell(score: dict[str, float] | None) -> str:
        return '{value:.3f} ({low:.3f} to {high:.3f})'.format(**score) if score else ''

    def words(key: str) -> list[str]:
        name, _, level = (key, '', '') if key in _SCORES else key.rpartition('_')
        return [text.format(level) for text in _SCORES[name]]

    return [
        [*words(key), cell(score), *(cell(scores[name].get(key)) for name in CONTROLS)]
        for key, score in scores.get('model', {}).items()
    ]


def chance_rows(chances: Record) -> list[list[str]]:
    """Title, meaning, and the figure of the probability and of the raw score."""
    kinds = [chances.get(name, {}) for name in ('probability', 'score')]
    return [
        [*words, *('' if kind.get(key) is None else f'{kind[key]:.3f}' for kind in kinds)]
        for key, words in CHANCE_SCORES.items()
        if kinds[1]
    ]
