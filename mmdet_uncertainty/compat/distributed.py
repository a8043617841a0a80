"""Distributed runs on CPUs: mmengine's launcher and model wrapper assume CUDA."""

import os
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.model import MMDistributedDataParallel, revert_sync_batchnorm
from mmengine.runner import runner
from torch import nn


class _CpuDataParallel(MMDistributedDataParallel):
    def __init__(self, module: nn.Module, device_ids: object = None, **options: Any) -> None:
        # SyncBatchNorm exists only for GPUs.
        super().__init__(module=revert_sync_batchnorm(module), device_ids=None, **options)


def start_cpu_group() -> None:
    """Under ``torchrun`` with no accelerator, join a gloo group before the Runner asks for NCCL."""
    if 'TORCHELASTIC_RUN_ID' in os.environ and get_device() == 'cpu':
        torch.distributed.init_process_group('gloo')
        runner.MMDistributedDataParallel = _CpuDataParallel
