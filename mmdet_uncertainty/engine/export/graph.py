"""From a module to an ONNX graph: the trace, and what a trace cannot hold."""

import ast
import io
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from ...files import Record
from ...ops.voting_plain import pick_one
from ...ops.voting_terms import Rule

if TYPE_CHECKING:
    import onnx

PASS_ALL, LOOK_AT_ALL = float(np.float32(-0.123456)), float(np.float32(-0.234567))
"""A trace follows one path through Python, and that must be the path with candidates on it. So we
trace with these for the head's and the edge head's thresholds, and write the real ones into
the graph afterwards."""
FEW = 300.125
"""Likewise for the number of candidates, which with no threshold can be too many to check."""


class _Calling(nn.Module):
    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        self.forward = function


def traced(
    module: nn.Module, inputs: dict[str, Tensor], outputs: Sequence[str], axes: Record
) -> 'onnx.ModelProto':
    import onnx

    # Dynamo cannot follow the data-dependent lengths that MMDetection's containers check.
    tracer: Record = dict(dynamo=False) if torch.__version__ >= '2.5' else {}
    content = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')
        torch.onnx.export(
            module.eval(), tuple(inputs.values()), content, input_names=list(inputs),  # type: ignore[arg-type]
            output_names=outputs, dynamic_axes=axes, opset_version=17, **tracer,
        )  # fmt: skip
    return onnx.load_from_string(content.getvalue())


def _loop_for(node: 'onnx.NodeProto', prefix: str) -> list['onnx.NodeProto']:
    """The nodes that run ``pick_one`` until it says to stop."""
    from onnx import TensorProto, compose, helper

    method, threshold, per_sigma, most = ast.literal_eval(node.attribute[0].s.decode())
    rule = Rule(method, threshold, per_sigma, 0, 0, most, False)
    given = dict(live=torch.rand(9), table=torch.rand(6, 9), floor=torch.tensor(0.1))
    axes = dict(live={0: 'n'}, table={1: 'n'}, left={0: 'n'})
    step = _Calling(lambda live, table, floor: pick_one(live, table, floor, rule))
    body = traced(step, given, ['goes_on', 'left', 'row', 'score'], axes).graph
    body = compose.add_prefix_graph(body, prefix)
    live, *fixed = body.input
    counters = [
        helper.make_tensor_value_info(prefix + name, kind, [])
        for name, kind in (('count', TensorProto.INT64), ('going', TensorProto.BOOL))
    ]
    links = [helper.make_node('Identity', [a], [b.name]) for a, b in zip(node.input[1:], fixed)]
    body = helper.make_graph(
        [*links, *body.node], prefix, [*counters, live], body.output, body.initializer
    )
    limits = [(prefix + 'most', TensorProto.INT64, most), (prefix + 'go', TensorProto.BOOL, True)]
    nodes = [
        helper.make_node('Constant', [], [name], value=helper.make_tensor(name, kind, [], [value]))
        for name, kind, value in limits
    ]
    inputs = [prefix + 'most', prefix + 'go', node.input[0]]
    return [*nodes, helper.make_node('Loop', inputs, [prefix + 'rest', *node.output], body=body)]


def fill_in_loops(content: 'onnx.ModelProto') -> None:
    nodes = [
        part
        for number, node in enumerate(content.graph.node)
        for part in (_loop_for(node, f'pick{number}/') if node.domain == 'unfilled' else [node])
    ]
    standard = [opset for opset in content.opset_import if not opset.domain]
    del content.graph.node[:], content.opset_import[:]
    content.graph.node.extend(nodes)
    content.opset_import.extend(standard)


def set_threshold(content: 'onnx.ModelProto', stand_in: float, threshold: float) -> None:
    from onnx import numpy_helper

    for node in content.graph.node:
        for stored in (a.t for a in node.attribute if node.op_type == 'Constant' and not a.t.dims):
            if (value := numpy_helper.to_array(stored)) == stand_in:
                stored.CopyFrom(numpy_helper.from_array(np.array(threshold, value.dtype)))
