"""A device that is not the CPU, on any machine: it computes there, but keeps CUDA's rules.

Its tensors do not mix with the CPU's and are no NumPy arrays. Importing this changes torch for the
whole process, so tests run it as a script: `python second_device.py -m MODULE ARGUMENTS...`.
"""

import functools
import runpy
import sys

import torch
from mmengine.structures import instance_data
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

NAME, aten = 'second', torch.ops.aten
TAKES_CPU_INDICES = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_


class Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


class OnSecond(torch.Tensor):
    def __new__(cls, plain):
        self = cls._make_wrapper_subclass(
            cls, plain.shape, plain.stride(), plain.storage_offset(), dtype=plain.dtype,
            device=f'{NAME}:0',
        )  # fmt: skip
        self.plain = plain
        return self

    def as_subclass(self, kind):
        with torch._C.DisableTorchFunctionSubclass():
            alias = aten.alias(self)
        alias.__class__ = on_second(kind)
        return alias

    def tolist(self):
        return self.plain.tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError(f"can't convert a tensor on {NAME} to numpy")
        return self.plain.numpy().copy()

    def __repr__(self):
        return f'{self.plain} on {NAME}'

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return compute(op, *args, **kwargs or {})


@functools.cache
def on_second(kind):
    if kind is torch.Tensor or issubclass(kind, OnSecond):
        return OnSecond if kind is torch.Tensor else kind
    both = type(kind.__name__, (kind, OnSecond), {})
    both.__torch_function__ = vars(torch.Tensor)['__torch_function__']  # torch had switched it off
    return both


class MasksOnSecond(type):
    def __instancecheck__(cls, value):
        return isinstance(value, OnSecond) and value.dtype is torch.bool


def check_devices(op, args, kwargs):
    if op.overloadpacket in TAKES_CPU_INDICES:
        indices = [index for index in args[1] if isinstance(index, OnSecond)]
        args = args[0], indices, *args[2:]
    for value in pytree.tree_leaves((args, kwargs)):
        if torch.is_tensor(value) and not isinstance(value, OnSecond) and value.dim():
            raise RuntimeError(f'{op} got tensors on two devices, {NAME} and cpu')


def compute(op, *args, **kwargs):
    if op.overloadpacket is not aten.copy_:
        check_devices(op, args, kwargs)
    target = kwargs.get('device')
    if target:
        kwargs['device'] = torch.device('cpu')
    given = {id(v.plain): v for v in pytree.tree_leaves((args, kwargs)) if isinstance(v, OnSecond)}
    args, kwargs = pytree.tree_map_only(OnSecond, lambda v: v.plain, (args, kwargs))
    result = op(*args, **kwargs)
    if target and target.type == 'cpu' or op is aten.copy_.default and id(result) not in given:
        return result

    def placed(plain):
        if id(plain) not in given or not op._schema.is_mutable:
            return OnSecond(plain)
        own = given[id(plain)]
        if (own.shape, own.stride()) != (plain.shape, plain.stride()):
            own.data = OnSecond(plain)
        return own

    return pytree.tree_map_only(torch.Tensor, placed, result)


_setup_privateuseone_for_python_backend(NAME, Backend())
torch.__future__.set_swap_module_params_on_conversion(True)
instance_data.IndexType |= OnSecond  # mmengine lists each device's types by hand
instance_data.BoolTypeTensor |= MasksOnSecond('Mask', (), {})
library = torch.library.Library('aten', 'IMPL')
for factory in (aten.empty.memory_format, aten.empty_strided.default):
    library.impl(factory, lambda *a, op=factory, **k: compute(op, *a, **k), 'PrivateUse1')
# `torch.tensor` copies with Python's dispatch switched off.
library.impl('_copy_from', lambda x, to, *_: (to.plain.copy_(x), to)[1], 'PrivateUse1')

if __name__ == '__main__':
    sys.argv = sys.argv[2:]
    runpy.run_module(sys.argv[0], run_name='__main__')
