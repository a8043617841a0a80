import pytest
import timm
import torch

from mmdet_uncertainty import InputError, TimmBackbone


@pytest.fixture(scope='module')
def saved(tmp_path_factory):
    whole, path = timm.create_model('convnext_atto').eval(), tmp_path_factory.mktemp('w') / 'w.pth'
    torch.save(whole.state_dict(), path)
    return whole, dict(type='Pretrained', checkpoint=str(path))


def test_it_gives_the_whole_networks_stages(saved):
    whole, init_cfg = saved
    backbone = TimmBackbone('convnext_atto', (1, 2), ('stem', 'conv_dw'), init_cfg).eval()
    backbone.init_weights()
    image = torch.randn(1, 3, 32, 48)
    second = whole.stages[:2](whole.stem(image))
    torch.testing.assert_close(backbone(image), (second, whole.stages[2](second)))
    assert not backbone.net.stages_1.blocks[0].conv_dw.weight.requires_grad
    assert backbone.net.stages_1.blocks[0].mlp.fc1.weight.requires_grad


def test_maps_cover_tiny_and_odd_images():
    maps = TimmBackbone('convnext_atto', (1, 2))(torch.randn(1, 3, 4, 33))
    assert [tuple(level.shape[2:]) for level in maps] == [(2, 6), (1, 3)]


def test_mistakes_are_named(saved):
    with pytest.raises(InputError, match='convnext_huge_typo'):
        TimmBackbone('convnext_huge_typo', (1,))
    with pytest.raises(InputError, match='layer1'):
        TimmBackbone('convnext_atto', (1,), frozen=('layer1',))
    for other in ('resnet18', 'convnext_femto'):
        with pytest.raises(InputError, match="another network's weights"):
            TimmBackbone(other, (1,), init_cfg=saved[1]).init_weights()
