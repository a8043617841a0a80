"""The training of ``fit``: a quiet Runner that shows progress and can be killed at any moment."""

import contextlib
import io
import time
import uuid
from pathlib import Path

import torch
from mmengine.config import Config
from mmengine.dist import broadcast_object_list, is_distributed, is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor

from ..compat.distributed import runner_on
from ..errors import InputError
from ..files import replacing
from ..models.guards import divergence
from ..progress import progress_of, say

RESUME_FILE, TRAINED_FILE = 'resume.pth', 'trained.pth'
_SAVE_EVERY = 60  # seconds


class _Supervisor(Hook):
    priority = 'VERY_LOW'

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self.folder, self.stack, self.loss = folder, stack, 0.0

    def before_train(self, runner: Runner) -> None:
        if runner.iter:
            say(f'Resuming at step {runner.iter}.')
        self.saved, self.steps = time.monotonic(), 0
        self.advance = self.stack.enter_context(
            progress_of('Training', runner.max_iters, runner.iter)
        )

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: object, outputs: dict[str, Tensor]
    ) -> None:
        self.steps += 1
        self.loss += (outputs['loss'].item() - self.loss) / min(self.steps, 30)
        self.advance(f'loss {self.loss:.3f}')
        last, due = (
            runner.iter + 1 == runner.max_iters,
            time.monotonic() - self.saved >= _SAVE_EVERY,
        )
        if not runner.log_processor.by_epoch and (last or due):
            self._save(runner, last)

    def after_train_epoch(self, runner: Runner) -> None:
        if runner.log_processor.by_epoch:
            self._save(runner, runner.epoch + 1 == runner.max_epochs)

    def _save(self, runner: Runner, last: bool) -> None:
        if not all(parameter.isfinite().all() for parameter in runner.model.parameters()):
            raise divergence('the weights')
        if is_main_process():
            with replacing(self.folder / (TRAINED_FILE if last else RESUME_FILE)) as partial:
                by_epoch = runner.log_processor.by_epoch
                runner.save_checkpoint(str(partial.parent), partial.name, by_epoch=by_epoch)
        self.saved = time.monotonic()


def train(cfg: Config, folder: Path, device: torch.device, start: Path | None) -> None:
    """Leave ``TRAINED_FILE`` in the first process's ``folder``, going on from what is there."""
    resume_file = folder / RESUME_FILE
    # The other processes may be on other machines.
    state = [(folder / TRAINED_FILE).exists(), resume_file.exists() and resume_file.read_bytes()]
    broadcast_object_list(state)
    if state[0]:
        return
    if isinstance(state[1], bytes) and not is_main_process():
        resume_file.write_bytes(state[1])
    cfg = Config(cfg.to_dict())
    cfg.work_dir, cfg.resume = str(folder / 'log'), resume_file.exists()
    cfg.load_from = str(resume_file) if cfg.resume else start and str(start)
    # mmengine keeps loggers and visualizers by name, and an earlier run's point to its folder.
    cfg.experiment_name = cfg.visualizer.name = f'fit-{uuid.uuid4()}'
    cfg.launcher = 'pytorch' if is_distributed() else 'none'
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    cfg.default_hooks = dict(cfg.get('default_hooks') or {}, checkpoint=None)
    cfg.log_processor = dict(cfg.get('log_processor') or {}, by_epoch='max_epochs' in cfg.train_cfg)
    # All that it prints is in the log file too.
    with (
        contextlib.redirect_stdout(io.StringIO()),
        runner_on(device),
        contextlib.ExitStack() as stack,
    ):
        supervisor = _Supervisor(folder, stack)
        try:
            runner = Runner.from_cfg(cfg)
            runner.register_hook(supervisor)
            runner.train()
        except (AssertionError, KeyError, TypeError) as error:
            if hasattr(supervisor, 'steps'):
                raise
            raise InputError(f"The config's training does not start: {error}") from error
