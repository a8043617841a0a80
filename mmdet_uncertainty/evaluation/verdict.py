"""What the figures of ``summarise`` come to, in plain words."""

from collections.abc import Callable
from typing import NamedTuple

from ..files import Record
from ..progress import percent

MIN_JUDGED = 20
"""A class or a size with fewer boxes gets no verdict."""
_MAX_NAMED = 8


class Finding(NamedTuple):
    topic: str
    text: str
    good: bool | None = None


class Verdict(NamedTuple):
    findings: list[Finding]
    advice: list[str]


def falls_short(score: Record | None, count: int, level: float) -> bool:
    """By more than the luck of the draw."""
    return bool(score and count >= MIN_JUDGED and score['high'] < level)


def box_coverage(group: Record) -> tuple[Record | None, int]:
    return group.get('model', {}).get('box_coverage'), group.get('matches', 0)


def cover_recall(group: Record) -> tuple[Record | None, int]:
    return group.get('recall'), group.get('objects', 0)


def _outcome(
    scores: Record, read: Callable[[Record], tuple[Record | None, int]], level: float
) -> tuple[str, bool | None, bool]:
    """The words, whether the promise held, and whether some group fell short."""
    score, count = read(scores)
    if not score or count < MIN_JUDGED:
        return f'These images have {count} to judge it by, which is too few.', None, False
    held = not falls_short(score, count, level)
    shown = '{value:.1%} ({low:.1%} to {high:.1%})'.format(**score)
    text = f'On these images it {"held" if held else "did not hold"}: {shown}.'
    groups = [*scores['by_class'].items()]
    groups += [(f'{name} objects', group) for name, group in scores['by_size'].items()]
    short = sorted(
        (own['value'], name)
        for name, group in groups
        if (own := read(group)[0]) and falls_short(*read(group), level)
    )
    if short:
        named = ', '.join(f'{name} ({value:.0%})' for value, name in short[:_MAX_NAMED])
        more = f', and {len(short) - _MAX_NAMED} more' * (len(short) > _MAX_NAMED)
        return f'{text} It fell short for {named}{more}.', held, True
    return f'{text} No class or size fell short by more than chance.', held, False


def _detector(summary: Record, verdict: Verdict) -> None:
    counts = summary['chances']
    if summary['AP'] is None:
        verdict.findings.append(Finding('The detector', 'These images have no objects to find.'))
        return
    found, real = (counts['real'] / max(counts[key], 1) for key in ('objects', 'detections'))
    text = (
        f'From a score of {counts["min_score"]} on, it finds {found:.0%} of the '
        f'{counts["objects"]} objects, and {real:.0%} of its detections match a label. Its AP is '
        f'{summary["AP"]:.1f} of 100.'
    )
    weak = [name for name, ap in summary['classes'].items() if ap < summary['AP'] / 2]
    if weak:
        named = ', '.join(sorted(weak, key=summary['classes'].get)[:_MAX_NAMED])
        text += f' It is weakest on {named}.'
    verdict.findings.append(Finding('The detector', text))
    if found < 0.7:
        verdict.advice.append(
            'It misses many objects. Train longer (`fit --iterations`), on more images or, if the '
            'missed ones are small, with a larger `--image-size`.'
        )
    if counts['detections'] and real < 0.75:
        verdict.advice.append(
            'Many detections match no label. `audit` shows whether labels are missing; if none '
            'is, keep only detections with a higher score or probability.'
        )


def _error_bars(scores: Record | None, verdict: Verdict) -> None:
    if not scores:
        verdict.findings.append(Finding('Error bars', 'These results have no σ.'))
        verdict.advice.append('`fit --retrofit` gives a trained detector error bars.')
        return
    if not scores['calibrated']:
        text = 'σ is raw: it ranks edges from sure to unsure, and promises nothing.'
        verdict.findings.append(Finding('Error bars', text))
        verdict.advice.append('`calibrate RUN LABELS` turns σ into error bars.')
        return
    level = scores['coverage_level']
    outcome, held, some_short = _outcome(scores, box_coverage, level)
    promise = (
        f'Promised: of the detections that match an object, {percent(level)} have all four true '
        'edges within their bars.'
    )
    verdict.findings.append(Finding('Error bars', f'{promise} {outcome}', held))
    if held is False:
        verdict.advice.append(
            'The bars are too narrow here, so these images or their labels differ from those that '
            'calibrated them. Run `calibrate` on images like these.'
        )
    elif some_short:
        verdict.advice.append(
            'Run `calibrate` on more images. A class or size with 40 matches or more that falls '
            'short there gets wider bars.'
        )


def _covers(scores: Record | None, calibrated: bool, verdict: Verdict) -> None:
    if not scores:
        if calibrated:
            verdict.findings.append(Finding('Missed objects', 'Nothing is promised about them.'))
            verdict.advice.append(
                'If no object may be missed, `calibrate RUN LABELS --recall 0.9` makes a promise '
                'about every object.'
            )
        return
    level, least = scores['recall_level'], scores['min_size']
    outcome, held, some_short = _outcome(scores, cover_recall, level)
    text = (
        f"Promised: on average, {percent(level)} of an image's objects"
        + f' of {least:g} px or more' * bool(least)
        + f', missed ones counted, lie wholly inside a cover of their class. {outcome}'
    )
    if scores['median_growth']:
        text += (
            f' There are {scores["covers_per_object"]:.2f} covers for each object, and the median '
            f"one has {scores['median_growth']:.2f} times its box's area."
        )
    verdict.findings.append(Finding('Every object', text, held))
    if held is False:
        verdict.advice.append('Run `calibrate --recall` on images like these.')
    elif some_short:
        verdict.advice.append(
            'The promise of recall is an average over all objects. For one class, run `calibrate '
            '--recall` on labels that list only that class.'
        )


def _probability(chances: Record, verdict: Verdict) -> None:
    if 'probability' in chances:
        own, raw = (100 * chances[name]['ece'] for name in ('probability', 'score'))
        text = (
            f'It lies {own:.1f} points from how often a detection is real, on average; the raw '
            f'score lies {raw:.1f} from it.'
        )
        verdict.findings.append(Finding('Probability', text, own < 5))


def judge(summary: Record) -> Verdict:
    verdict, scores = Verdict([], []), summary.get('uncertainty')
    _detector(summary, verdict)
    _error_bars(scores, verdict)
    _covers(summary.get('covers'), bool(scores and scores['calibrated']), verdict)
    _probability(summary['chances'], verdict)
    return verdict
