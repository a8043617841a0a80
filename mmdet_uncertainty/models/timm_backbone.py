"""Any of timm's convolutional networks as a backbone."""

from collections.abc import Sequence
from typing import Any, cast

from mmdet.registry import MODELS
from mmengine.model import BaseModule
from mmengine.runner import CheckpointLoader
from torch import Tensor

from ..config_tree import Node
from ..errors import InputError
from ..ops.maps import pad_to_multiple


@MODELS.register_module()
class TimmBackbone(BaseModule):
    """Only training downloads weights: a saved detector opens without the network.

    Args:
        name: timm's name of the architecture.
        out_indices: the stages to return, as timm numbers them. Later ones are dropped.
        frozen: parameters whose name contains one of these do not train.
        init_cfg: ``dict(type='Pretrained', checkpoint=...)``, with ``timm://NAME`` or a file.
        options: for ``timm.create_model``, such as ``drop_path_rate``.
    """

    def __init__(
        self,
        name: str,
        out_indices: Sequence[int],
        frozen: Sequence[str] = (),
        init_cfg: Node | None = None,
        **options: Any,
    ) -> None:
        import timm

        super().__init__(init_cfg)
        if not timm.is_model(name):
            raise InputError(f'TimmBackbone: timm has no {name!r}. See timm.list_models().')
        net = timm.create_model(name, features_only=True, out_indices=tuple(out_indices), **options)
        self.net, self._stride = net, max(cast(Any, net).feature_info.reduction())
        parameters = dict(self.net.named_parameters())
        for part in frozen:
            if not any(part in key for key in parameters):
                raise InputError(f'TimmBackbone: no parameter of {name} has {part!r}; mend frozen.')
        for key, parameter in parameters.items():
            parameter.requires_grad_(not any(part in key for part in frozen))

    def init_weights(self) -> None:
        if self.init_cfg:
            source = dict(self.init_cfg)['checkpoint']
            # timm's feature extractor has `stages_0` where the whole network has `stages.0`.
            stored = CheckpointLoader.load_checkpoint(source, map_location='cpu')
            stored = {key.replace('.', '_'): value for key, value in stored.items()}
            try:
                own = self.net.state_dict()
                self.net.load_state_dict({key: stored[key.replace('.', '_')] for key in own})
            except (KeyError, RuntimeError):
                raise InputError(
                    f"TimmBackbone: {source} has another network's weights. Make the backbone's "
                    'name and init_cfg.checkpoint agree.'
                ) from None

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """``(B, 3, H, W)`` to one map per output stage, which covers at least the whole image."""
        # Unpadded strided convolutions drop the last rows, and fail on a tiny image.
        return tuple(self.net(pad_to_multiple(x, self._stride)))
