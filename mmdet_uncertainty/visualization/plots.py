"""Line charts in one style. matplotlib's drawing modules load on first use."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ..files import replacing

_COLOURS = ('#0072b2', '#d55e00', '#009e73', '#cc79a7')  # told apart with colour blindness too


def line_chart(
    lines: Mapping[str, Sequence[np.ndarray | Sequence[float]]],
    ideal: bool = False,
    **axes_text: object,
) -> bytes:
    """A PNG of named ``(x, y)`` lines. ``ideal`` adds the diagonal; the rest is for ``set``."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.6, 3.5), dpi=140, layout='constrained')
    axes = figure.subplots()
    if ideal:
        axes.axline((0, 0), slope=1, color='#888', linestyle='--', linewidth=1, label='ideal')
    for (name, (x, y)), colour in zip(lines.items(), _COLOURS):
        axes.plot(x, y, color=colour, label=name, marker='o' if len(x) < 30 else '', markersize=3)
    axes.set(**axes_text)
    axes.grid(alpha=0.25)
    axes.spines[['top', 'right']].set_visible(False)
    axes.legend(frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, format='png')
    return picture.getvalue()


def save_roc(path: Path, false_positives: np.ndarray, curves: Mapping[str, np.ndarray]) -> None:
    lines = {name: (false_positives, rate) for name, rate in curves.items()}
    chart = line_chart(lines, xlabel='False positives', ylabel='True positive rate', ylim=(0, 1))
    with replacing(path) as partial:
        partial.write_bytes(chart)
