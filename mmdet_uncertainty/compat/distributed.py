"""Devices and process groups: mmengine picks a device by itself, and its launcher assumes CUDA."""

import contextlib
import os
from collections.abc import Iterator
from unittest import mock

import torch
from mmengine.device import utils as mmengine_device
from mmengine.model import MMDistributedDataParallel, revert_sync_batchnorm
from mmengine.runner import runner
from torch import nn


class _CpuDataParallel(MMDistributedDataParallel):
    def __init__(self, module: nn.Module, device_ids: object = None, **options: object) -> None:
        # SyncBatchNorm exists only for GPUs.
        super().__init__(module=revert_sync_batchnorm(module), device_ids=None, **options)


def under_torchrun() -> bool:
    return 'TORCHELASTIC_RUN_ID' in os.environ


def _leave_group(device: torch.device) -> None:
    """torch 2.1's group joins gloo's workers with Python's lock held, and hangs if one needs it to
    free a tensor. A backend that outlives the group joins them itself, and releases the lock."""
    group = torch.distributed.distributed_c10d._get_default_group()
    backend = None if device.type == 'cuda' else group._get_backend(torch.device('cpu'))
    torch.distributed.destroy_process_group()
    del group, backend  # in this order


@contextlib.contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Under ``torchrun``, join the other processes: on NCCL with CUDA, and otherwise on gloo."""
    joins = under_torchrun() and not torch.distributed.is_initialized()
    if joins and device.type == 'cuda':
        torch.cuda.set_device(device)
    if joins:
        torch.distributed.init_process_group('nccl' if device.type == 'cuda' else 'gloo')
    try:
        yield
    finally:
        if joins:
            _leave_group(device)


@contextlib.contextmanager
def runner_on(device: torch.device) -> Iterator[None]:
    """A Runner built inside this uses ``device``."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(mmengine_device, 'DEVICE', device.type))
        if device.type == 'cuda':
            stack.enter_context(torch.cuda.device(device))
        else:
            wrapper = mock.patch.object(runner, 'MMDistributedDataParallel', _CpuDataParallel)
            stack.enter_context(wrapper)
        yield
