"""facebook/detr-resnet-50 as a checkpoint for MMDetection's DETR: python detr_weights.py OUT.pth"""

import re
import sys
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from mmdet_uncertainty.runs.checkpoints import Checkpoint
from mmdet_uncertainty.runs.detector import COCO_IDS

# Hugging Face's names to MMDetection's, applied in order.
_RENAMES = (
    ('^model[.]', ''),
    ('backbone.conv_encoder.model', 'backbone'),
    ('input_projection', 'neck.convs.0.conv'),
    ('query_position_embeddings', 'query_embedding'),
    ('self_attn_layer_norm', 'norms.0'),
    ('encoder_attn_layer_norm', 'norms.1'),
    ('^(encoder.*)final_layer_norm', r'\1norms.1'),
    ('final_layer_norm', 'norms.2'),
    ('self_attn', 'self_attn.attn'),
    ('encoder_attn', 'cross_attn.attn'),
    ('fc1', 'ffn.layers.0.0'),
    ('fc2', 'ffn.layers.1'),
    ('decoder.layernorm', 'decoder.post_norm'),
    ('class_labels_classifier', 'bbox_head.fc_cls'),
    ('bbox_predictor.layers.0', 'bbox_head.reg_ffn.layers.0.0'),
    ('bbox_predictor.layers.1', 'bbox_head.reg_ffn.layers.1'),
    ('bbox_predictor.layers.2', 'bbox_head.fc_reg'),
)


def detr_weights() -> dict[str, torch.Tensor]:
    weights = {}
    for name, value in load_file(
        hf_hub_download('facebook/detr-resnet-50', 'model.safetensors')
    ).items():
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        # It has a row for each COCO id, and then the background's.
        weights[name] = value[[*COCO_IDS, -1]] if 'fc_cls' in name else value
    for name in [name for name in weights if '.q_proj.' in name]:
        parts = [weights.pop(name.replace('q_proj', f'{part}_proj')) for part in 'qkv']
        weights[name.replace('q_proj.', 'in_proj_')] = torch.cat(parts)
    return weights


if __name__ == '__main__':
    Checkpoint(detr_weights()).write(Path(sys.argv[1]))
