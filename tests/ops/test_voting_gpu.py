"""The Triton kernels and the plain-torch vote, on a GPU if there is one."""

import math
import os
import subprocess
import sys

import pytest
import torch
from oracles import candidates, slow_spreads, slow_vote

from mmdet_uncertainty import InputError
from mmdet_uncertainty.ops import var_voting_nms, var_voting_nms_batch, voting

DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'


@pytest.fixture(params=['gpu', 'plain'])
def on_gpu(request, monkeypatch):
    if request.param == 'gpu':
        pytest.importorskip('triton', minversion='3')
        monkeypatch.setattr(voting, '_suits_triton', lambda boxes: True)
    else:
        monkeypatch.setattr(voting, '_kernel_for', lambda images, rule: 'plain')
    return lambda tensors: [tensor.to(DEVICE) for tensor in tensors]


@pytest.mark.parametrize('method', ['hard', 'linear', 'gaussian'])
@pytest.mark.parametrize(
    'counts, options',
    [
        ((25, 0, 1), {}),
        ((2300, 40), dict(max_num=6, min_score=0.3, weight_by_score=True, sigma_t=0.2)),
    ],
)
def test_a_batch_agrees_with_the_oracle(on_gpu, method, counts, options):
    images = [candidates(count, 3, seed=count) for count in counts]
    batch = var_voting_nms_batch([on_gpu(image) for image in images], method=method, **options)
    for image, picks in zip(images, batch, strict=True):
        expected = slow_vote(*image, method=method, **options)
        assert picks.keep.tolist() == [index for _, _, index in expected]
        assert picks.scores.tolist() == pytest.approx([score for _, score, _ in expected], abs=1e-5)
        boxes = torch.tensor([box for box, _, _ in expected]).view(-1, 4)
        torch.testing.assert_close(picks.boxes.cpu(), boxes)
        spreads = slow_spreads(*image[:2], image[3], picks.keep.cpu(), options.get('min_score', 0))
        torch.testing.assert_close(picks.spreads.cpu(), spreads, atol=1e-4, rtol=1e-4)


def test_ties_empty_boxes_and_extreme_stds(on_gpu):
    boxes = torch.tensor([[0.0, 0, 100, 100], [10, 0, 110, 100], [5, 5, 5, 5], [9, 9, 1, 1]])
    stds = torch.tensor([math.inf, 0, 1, 1])[:, None].expand(4, 4)
    inputs = on_gpu([boxes.half(), torch.full((4,), 0.5), stds, torch.zeros(4).int()])
    picks = var_voting_nms(*inputs, method='hard', iou_threshold=1)
    assert picks.keep.tolist() == [0, 1, 2, 3] and inputs[1].tolist() == [0.5] * 4
    torch.testing.assert_close(picks.boxes.cpu(), boxes[[1, 1, 2, 3]])
    assert var_voting_nms(*on_gpu(candidates(0, 1))).boxes.shape == (0, 4)


@pytest.mark.filterwarnings('ignore::RuntimeWarning')
@pytest.mark.parametrize('position, name', enumerate(['boxes', 'scores', 'stds', 'labels']))
def test_bad_values_are_named(on_gpu, position, name):
    inputs = candidates(5, 2)
    inputs[position][3] = -1 if name == 'labels' else math.nan
    with pytest.raises(InputError, match=name):
        var_voting_nms(*on_gpu(inputs))


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from mmdet_uncertainty.ops.voting_gpu import _suppress, _vote

kinds = dict(labels='*i64', keep='*i64', starts='*i32', counts='*i32', max_num='i32')
kinds |= dict.fromkeys(['threshold', 'per_sigma', 'per_sigma_t', 'min_score'], 'fp32')
for kernel, fixed in [(_vote, {}), *((_suppress, dict(METHOD=method)) for method in range(3))]:
    signature = {n: 'constexpr' if n.isupper() else kinds.get(n, '*fp32') for n in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, dict(fixed, BLOCK=512))
    assert triton.compile(source, target=GPUTarget('cuda', 80, 32)).asm['cubin']
"""


def test_the_kernels_compile_for_a_gpu():
    """The interpreter accepts Python that the compiler does not."""
    pytest.importorskip('triton', minversion='3.3')
    subprocess.run(
        [sys.executable, '-c', COMPILE], env=os.environ | dict(TRITON_INTERPRET='0'), check=True
    )
