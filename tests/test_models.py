import pytest
import torch
import torchvision

from quorumsgd import QuorumError
from quorumsgd.registry import MODELS


def build(name, shape, classes=10, **options):
    entry = MODELS.find(name, "model")
    return entry.call(entry.read(options, "model"), input_shape=shape, classes=classes)


@pytest.mark.parametrize(
    ("name", "shape", "parameters"),
    [
        ("mlp", (1, 28, 28), 785 * 24 + 25 * 10),
        ("convnet", (1, 28, 28), 21_840),
        ("simplenet", (1, 28, 28), 26 * 20 + 2881 * 50 + 510),
        ("cifarnet", (3, 32, 32), 62_006),
        (
            "cnn",
            (3, 32, 32),
            28 * 32
            + 289 * 64
            + 577 * 128
            + 1153 * (128 + 256)
            + 2305 * 256
            + 2 * (32 + 128 + 256)
            + 4097 * 1024
            + 1025 * 512
            + 5130,
        ),
        ("resnet18_small", (3, 32, 32), 11_173_962),
        ("resnet18", (3, 32, 32), 11_181_642),
    ],
)
def test_models_have_their_published_size(name, shape, parameters):
    assert sum(parameter.numel() for parameter in build(name, shape).parameters()) == parameters


@pytest.mark.parametrize("name", ["mlp", "convnet", "simplenet", "cifarnet", "cnn", "resnet18_small"])
@pytest.mark.parametrize("shape", [(1, 17, 19), (3, 30, 64)])
def test_sizes_follow_the_data(name, shape):
    assert build(name, shape, 7)(torch.randn(2, *shape)).shape == (2, 7)


@pytest.mark.parametrize("name", ["alexnet", "googlenet", "inception_v3", "MobileNetV2", "squeezenet1_0", "vit_b_32"])
def test_torchvisions_classifiers_take_small_grey_images(name):
    with torch.device("meta"):
        assert build(name, (1, 8, 8), 7).train()(torch.randn(2, 1, 8, 8)).shape == (2, 7)


def test_pretrained_weights_load_with_a_new_last_layer(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    weights = torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    monkeypatch.setattr(weights.value, "url", (tmp_path / "absent.pth").as_uri())
    with pytest.raises(QuorumError, match=f"Put .*absent.pth in {tmp_path}/hub/checkpoints"):
        build("squeezenet1_1", (3, 32, 32), pretrained=True)
    published = torchvision.models.squeezenet1_1().state_dict()
    torch.save(published, tmp_path / "hub/checkpoints/absent.pth")
    loaded = build("squeezenet1_1", (3, 32, 32), pretrained="true").state_dict()
    assert torch.equal(loaded["features.0.weight"], published["features.0.weight"])
    assert len(loaded["classifier.1.weight"]) == 10
