import pytest
import torch
from sklearn.datasets import load_digits
from torch.testing import assert_close
from transformers import AutoModel, Trainer, TrainingArguments

from wiener_bert import AutoencoderConfig, TransformerAutoencoder, WienerSelfAttention

DIGITS = torch.tensor(load_digits().data / 16, dtype=torch.float32)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"loss": "wiener"},
        {"loss": "likelihood", "attention": "dot"},
        {"decoder": "transformer", "image_shape": None},
        {"decoder": "masked", "patch_size": 2},
    ],
    ids=str,
)
@pytest.mark.slow(step=2)
def test_autoencoder_trains_with_stock_trainer_and_reloads(settings, tmp_path):
    model = TransformerAutoencoder(AutoencoderConfig(**{"image_shape": (8, 8)} | settings))
    rows, held_out = [{"inputs": row} for row in DIGITS[200:]], DIGITS[:200]
    arguments = TrainingArguments(
        tmp_path, max_steps=200, learning_rate=4e-3, per_device_train_batch_size=32, use_cpu=True
    )
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:8])
    trainer.train()
    assert "eval_loss" in trainer.evaluate()
    reconstruction = model(held_out).reconstruction
    assert (reconstruction - held_out).square().mean() < 0.5 * held_out.var(0).mean()
    assert_close(AutoModel.from_pretrained(tmp_path / "checkpoint-200")(held_out).reconstruction, reconstruction)


def test_classic_config_has_expected_parameter_count_and_pixel_positions():
    model = TransformerAutoencoder(AutoencoderConfig.classic()).eval()
    layer = torch.nn.TransformerEncoderLayer(4, 2, 100)
    encoder_parameter_count = 6 * sum(parameter.numel() for parameter in layer.parameters())
    assert model.num_parameters() == 17 * 4 + encoder_parameter_count + (256 + 1) * 128 + (128 + 1) * 64
    tokens = model.tokens(torch.zeros(2, 64), torch.zeros(2, 64, dtype=torch.bool))
    assert torch.equal(tokens[0], tokens[1])
    assert_close(tokens[0, 1] - tokens[0, 0], torch.tensor([0.8415, -0.4597, 0.01, 0.0]), atol=1e-4, rtol=0)
    assert_close(model(DIGITS[:5]).reconstruction[3], model(DIGITS[3:4]).reconstruction[0])
    with pytest.raises(ValueError, match="from 0 to 1"):
        model(DIGITS * 16)


def test_autoencoder_uses_wiener_attention_and_rejects_reload_with_dot_product(tmp_path):
    model = TransformerAutoencoder(AutoencoderConfig())
    assert type(model.encoder[0].attention) is WienerSelfAttention
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="other settings"):
        AutoModel.from_pretrained(tmp_path, attention="dot")


@pytest.mark.parametrize("attention", ["wiener", "dot"])
@pytest.mark.parametrize(
    "layout",
    [
        {"image_shape": (5, 3), "patch_size": 2},
        {"image_shape": (2, 2)},
        {"num_features": 7, "num_tokens": 3},
        {"num_features": 3, "categories": [2, 0, 3]},
    ],
    ids=str,
)
def test_masked_prediction_depends_only_on_other_features(layout, attention):
    config = AutoencoderConfig(decoder="masked", attention=attention, num_hidden_layers=2, **layout)
    model, feature_count = TransformerAutoencoder(config).eval().double(), config.num_features
    rows = torch.rand(1, feature_count).round()
    changed = (rows - torch.eye(feature_count)).abs()  # Row i of `changed` differs from `rows` in feature i.
    before, after = model(rows).surprise, model(changed, rows.expand(feature_count, -1)).surprise
    assert ((after - before).abs() > 1e-12).tolist() == (~torch.eye(feature_count, dtype=torch.bool)).tolist()


def test_masked_anomaly_scores_match_definitions():
    model = TransformerAutoencoder(AutoencoderConfig(decoder="masked", num_features=2, categories=[3, 0])).eval()
    model.masked.fit_priors(torch.tensor([[0, 0.5], [0, 0.5], [1, 0.5]]))
    output = model(torch.tensor([[0, 0.25], [1, 0.25], [2, 0.25], [torch.nan, 0.25]]))
    probabilities, prior = (-output.surprise[:3, 0].sqrt()).exp(), torch.tensor([2.5, 1.5, 0.5]) / 4.5
    assert_close(probabilities.sum(), torch.tensor(1.0))
    assert_close(output.log_ratio[:3, 0], (prior / probabilities).log())
    assert_close(output.excess[:3, 0], -probabilities.log() + (probabilities * probabilities.log()).sum())
    assert output.reconstruction[0, 0] == probabilities.argmax()
    assert output.surprise[3, 0] == output.log_ratio[3, 0] == output.excess[3, 0] == 0


@pytest.mark.parametrize("decoder", ["dense", "masked"])
@pytest.mark.parametrize("shape", [(1, 1), (5, 3), (28, 28)])
def test_autoencoder_supports_any_image_size_with_missing_pixels(shape, decoder):
    images = torch.rand(2, *shape)
    images[0, 0, 0] = torch.nan
    output = TransformerAutoencoder(AutoencoderConfig(image_shape=shape, loss="likelihood", decoder=decoder))(images)
    assert output.reconstruction.shape == output.surprise.shape == images.shape
    assert output.loss.isfinite()


@pytest.mark.parametrize("setting", [{"attention": "dots"}, {"loss": "l1"}, {"image_shape": (8,)}, {"latent_size": 0}])
def test_invalid_config_error_names_field(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        AutoencoderConfig(**setting)
