"""The training of ``fit``: a quiet Runner that shows progress and can be killed at any moment."""

import contextlib
import io
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..files import replacing
from .loading import read_checkpoint

RESUME_FILE = 'resume.pth'
_SAVE_EVERY, _REPORT_EVERY = 60, 15  # seconds


def _clock(seconds: float) -> str:
    return f'{int(seconds // 60)}:{int(seconds % 60):02}'


class _Supervisor(Hook):
    priority = 'VERY_LOW'

    def __init__(self, say: Callable[[str], None]) -> None:
        self.say, self.losses = say, list[float]()

    def before_train(self, runner: Any) -> None:
        self.first_step = runner.iter
        self.started = self.saved = self.reported = time.monotonic()
        if runner.iter:
            self.say(f'Resuming at step {runner.iter}.')

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        if runner.iter == self.first_step:  # skipping the batches that are done took time
            self.started = time.monotonic()

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        now, step = time.monotonic(), runner.iter + 1
        self.losses.append(outputs['loss'].item())
        done = step - self.first_step
        if now - self.reported >= _REPORT_EVERY or done == 10 or step == runner.max_iters:
            left = (now - self.started) / done * (runner.max_iters - step)
            loss = sum(self.losses) / len(self.losses)
            self.say(f'step {step}/{runner.max_iters}  loss {loss:.3f}  time left {_clock(left)}')
            self.reported, self.losses = now, []
        if not runner.log_processor.by_epoch and (
            now - self.saved >= _SAVE_EVERY or step == runner.max_iters
        ):
            self._save(runner, by_epoch=False)

    def after_train_epoch(self, runner: Any) -> None:
        if runner.log_processor.by_epoch:
            self._save(runner, by_epoch=True)

    def _save(self, runner: Any, by_epoch: bool) -> None:
        # A step with a finite loss can still break the weights; the next loss stops the run.
        if all(torch.isfinite(parameter).all() for parameter in runner.model.parameters()):
            with replacing(Path(runner.work_dir).parent / RESUME_FILE) as partial:
                runner.save_checkpoint(str(partial.parent), partial.name, by_epoch=by_epoch)
        self.saved = time.monotonic()


def train(cfg: Config, run: Path, say: Callable[[str], None]) -> dict[str, Any]:
    """Train, from ``run``'s resume file if there is one, and return the final checkpoint."""
    cfg, resume_file = Config(cfg.to_dict()), run / RESUME_FILE
    cfg.work_dir, cfg.resume = str(run / 'log'), resume_file.is_file()
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    cfg.default_hooks = dict(cfg.get('default_hooks') or {}, checkpoint=None)
    cfg.log_processor = dict(cfg.get('log_processor') or {}, by_epoch='max_epochs' in cfg.train_cfg)
    if cfg.resume:
        cfg.load_from = str(resume_file)
    with contextlib.redirect_stdout(io.StringIO()):  # all of it is in the log file too
        runner = Runner.from_cfg(cfg)
        runner.register_hook(_Supervisor(say))
        runner.train()
    return read_checkpoint(resume_file)
