"""``timm://NAME`` as a checkpoint: ImageNet weights by name, from Hugging Face."""

from mmengine.runner import CheckpointLoader
from torch import Tensor

from ..errors import InputError

_CLASSIFIER = ('fc.', 'head.', 'pre_logits.', 'classifier.')


@CheckpointLoader.register_scheme(prefixes='timm://')
def load_from_timm(filename: str, map_location: object = None) -> dict[str, Tensor]:
    """The state dict of a timm model, less its classifier. Fits MMDetection's ``ResNet`` too."""
    import timm

    try:
        model = timm.create_model(filename.removeprefix('timm://'), pretrained=True)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f'Cannot get the pretrained weights {filename}: {error} Check the name and the way to '
            "huggingface.co, or set the backbone's init_cfg.checkpoint to a local file."
        ) from error
    return {k: v for k, v in model.state_dict().items() if not k.startswith(_CLASSIFIER)}
