"""Retrofit the ablation's stock Faster R-CNN, and facebook/detr-resnet-50."""

import json
import re
from pathlib import Path
from typing import Any

import common
import torch
from ablation import PLAIN, STUDIES, split
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from mmdet_uncertainty.engine.loading import COCO_IDS, read_checkpoint, write_checkpoint
from mmdet_uncertainty.engine.tuning import precision_after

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


def correlations(run: Path) -> dict[str, Any]:
    metrics = json.loads((run / 'metrics.json').read_text())
    scores = metrics['uncertainty']
    values = {name: scores[name]['rank_correlation']['value'] for name in ('model', 'size_only')}
    return dict(values, AP=metrics['AP'], minutes=common.training_minutes(run / 'log'))


def main() -> None:
    args = common.parser(__doc__).parse_args()
    work, config = args.work_dir, STUDIES[0][2]
    options = args.data / 'bccd', '--config', config
    beside = '--cfg-options', 'model.roi_head.bbox_head.loss_bbox.objective=beside'
    stock = common.fit(work / 'bccd_faster-rcnn_0_beside', *options, *beside)
    full = common.fit(work / 'bccd_faster-rcnn_0', *options)
    checkpoint = read_checkpoint(stock / 'model.pth')
    weights = {
        k: v
        for k, v in checkpoint['state_dict'].items()
        if not re.search('variance|calibration', k)
    }
    write_checkpoint(work / 'stock.pth', dict(checkpoint, state_dict=weights))
    unseen = '--holdout', stock / 'labels/calibrate.json'
    ours = common.fit(work / 'bccd_retrofit', *options, '--retrofit', work / 'stock.pth', *unseen)

    write_checkpoint(work / 'detr.pth', dict(state_dict=detr_weights()))
    options = args.data / 'coco', '--config', common.CONFIGS / 'detr.py', '--iterations', 150
    detr = common.fit(work / 'coco_detr', *options, '--retrofit', work / 'detr.pth')

    runs = {
        'Faster R-CNN on bccd, trained with KLLoss': full,
        'the stock one, retrofitted': ours,
        'DETR on coco, retrofitted': detr,
    }
    figures = {title: correlations(run) for title, run in runs.items()}
    stock_ap = precision_after(PLAIN, *split(stock, 'val')).summary()['AP']
    rows = [
        (
            title,
            f'{f["minutes"]:.1f}',
            f'{f["AP"]:.1f}',
            '' if 'DETR' in title else f'{f["AP"] - stock_ap:+.1f}',
            f'{f["model"]:.2f} / {f["size_only"]:.2f}',
        )
        for title, f in figures.items()
    ]
    header = ('', 'training, min', 'AP', 'over stock', 'rank correlation / size only')
    common.publish('retrofit', dict(figures, stock_AP=stock_ap), header, rows)


if __name__ == '__main__':
    main()
