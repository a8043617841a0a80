"""What the benchmarks share: running our commands, timing, and writing figures into the docs."""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from mmdet_uncertainty.files import write_json, write_text

ROOT = Path(__file__).resolve().parents[2]
CONFIGS = ROOT / 'tools/benchmarks/configs'
FACE_SIZE = 16
"""Faces with a shorter side than this many pixels are scored as crowds."""


def parser(description: str | None, data: bool = True) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    if data:
        arguments.add_argument('data', type=Path, help='holds bccd/, wider_face/ and coco/')
    text = 'keeps finished work, so that the command resumes'
    arguments.add_argument('--work-dir', type=Path, default=Path('runs/benchmarks'), help=text)
    return arguments


def command(name: str, *arguments: Any, **environment: Any) -> float:
    """Run a program of this Python environment, and return the seconds that it took."""
    start, folder = time.monotonic(), Path(sys.executable).parent
    env = os.environ | {key: str(value) for key, value in environment.items()}
    env['PATH'] = f'{folder}{os.pathsep}{env["PATH"]}'
    subprocess.run([name, *map(str, arguments)], check=True, env=env, stdout=subprocess.DEVNULL)
    return time.monotonic() - start


def fit(run: Path, *arguments: Any) -> Path:
    """``mmdet-uncertainty fit``, unless ``run`` is finished."""
    if not (run / 'metrics.json').exists():
        command('mmdet-uncertainty', 'fit', '--work-dir', run, *arguments)
    return run


def interleaved(
    calls: Mapping[str, Callable[[], Any]], rounds: int, budget: float = float('inf')
) -> dict[str, float]:
    """Each call's median seconds, taking turns. A call drops out once it has used ``budget``."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    shuffler = random.Random(0)  # whoever follows a long call finds the caches cold
    for _ in range(rounds):
        for name, call in shuffler.sample(list(calls.items()), len(calls)):
            if sum(times[name]) < budget:
                start = time.perf_counter()
                call()
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}


def publish(name: str, figures: Any, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write ``docs/results/<name>.json``, and the table between two ``<!-- name -->`` marks."""
    cpu = re.search('model name\t: (.*)', Path('/proc/cpuinfo').read_text())
    setting = dict(cpu=cpu and cpu[1], threads=torch.get_num_threads(), torch=torch.__version__)
    setting['gpu'] = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: float(f'{float(text):.5g}'))
    if figures is not None:
        write_json(ROOT / f'docs/results/{name}.json', dict(setting, figures=rounded), indent=1)

    lines = (header, ['---'] * len(header), *rows)
    table = ''.join(f'| {" | ".join(map(str, line))} |\n' for line in lines)
    print(table)
    mark = f'<!-- {name} -->\n'
    for page in (ROOT / 'docs').glob('*.md'):
        if len(parts := page.read_text().split(mark)) == 3:
            write_text(page, mark.join([parts[0], f'\n{table}\n', parts[2]]))


def stored(name: str) -> dict[str, Any]:
    """The figures that were last published under this name."""
    path = ROOT / f'docs/results/{name}.json'
    return json.loads(path.read_text())['figures'] if path.exists() else {}


def formatted(figures: Mapping[str, Any], *cells: str) -> list[list[str]]:
    """A row for each name. In a cell's format, ``{0}`` is that name's figures."""
    return [[name, *(cell.format(own) for cell in cells)] for name, own in figures.items()]
