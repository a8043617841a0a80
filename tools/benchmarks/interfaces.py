"""Time each way of calling a bccd model, from a new process, on one image or a few."""

import subprocess
import sys

import common
import numpy as np
from PIL import Image
from short_runs import short_run

STOPWATCH = 'import time\n{}\nstart = time.perf_counter()\n{}\nprint(time.perf_counter() - start)'


def python_seconds(setup: str, work: str) -> float:
    code = STOPWATCH.format(setup, work)
    done = subprocess.run([sys.executable, '-c', code], capture_output=True, text=True, check=True)
    return float(done.stdout.split()[-1])


def main() -> None:
    args = common.parser(__doc__).parse_args()
    run, out = short_run('gfl', args.data, args.work_dir), args.work_dir / 'timed'
    photo = min((args.data / 'bccd/images').iterdir())
    model = str(run / 'config.py'), str(run / 'model.pth')
    out.mkdir(exist_ok=True)
    Image.fromarray(np.tile(Image.open(photo), (13, 13, 1))[:6000, :8000]).save(out / 'large.jpg')

    ours = 'import mmdet_uncertainty as m, torch'
    each = f'[call({str(photo)!r}) for _ in range(10)]'
    snippets = {
        'import `mmdet.models`': ('', 'import mmdet.models'),
        'import us after that': ('import mmdet.models', 'import mmdet_uncertainty'),
        'the first vote in a process': (
            ours,
            'x = torch.ones(1, 4); m.ops.var_voting_nms(x, x[:, 0], x, x[:, 0].long())',
        ),
        '`inference_detector`, 10 images': (
            f'from mmdet.apis import *; d = init_detector(*{model}, device="cpu")\n'
            f'call = lambda p: inference_detector(d, p); {each}',
            each,
        ),
        'the inferencer, 10 images': (
            f'{ours}; call = m.UncertaintyInferencer({str(run)!r}); {each}',
            each,
        ),
    }
    commands = {
        '`--help`': ['--help'],
        '`predict`, one image': ['predict', run, photo, '--out', out / 'one'],
        '`predict`, one of 8,000×6,000': ['predict', run, out / 'large.jpg', '--out', out / 'one'],
        '`export`': ['export', run, '--out', out / 'model.onnx'],
    }
    seconds = {name: python_seconds(*snippet) for name, snippet in snippets.items()}
    seconds |= {
        name: common.command('mmdet-uncertainty', *words) for name, words in commands.items()
    }
    common.publish(
        'interfaces', seconds, ('', 'seconds'), [(k, f'{v:.2f}') for k, v in seconds.items()]
    )


if __name__ == '__main__':
    main()
