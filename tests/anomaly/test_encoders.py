"""Tests of pretrained encoders: pooling, multimodal submodels, encoder-decoders and masked patches."""

import pytest
import tiny
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer
from torch.testing import assert_close

from wiener_bert.anomaly.encoders import PhotoEncoder, TextEncoder

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
IMAGE_SIZES = SIZES | {"image_size": 32, "patch_size": 8}
TEXTS = ["a good film", "bad"]


def embed_items(encoder_class, directory, items):
    encoder = encoder_class.from_name(directory)
    encoder.fit(items)
    return torch.stack(encoder.embed_inputs(items))


@pytest.mark.parametrize("mode", ["cls", "max"])
def test_text_encoder_pooling_matches_sentence_transformers(mode, tmp_path):
    for part in (transformers.BertModel(tiny.make_stock_config()), tiny.make_tokenizer()):
        part.save_pretrained(tmp_path / "bert")
    width = tiny.make_stock_config().hidden_size
    model = SentenceTransformer(
        modules=[Transformer(str(tmp_path / "bert")), Pooling(width, mode), Dense(width, 8)], device="cpu"
    )
    model.save(str(tmp_path / "encoder"))
    expected = model.encode(TEXTS, convert_to_tensor=True, normalize_embeddings=True)
    assert_close(embed_items(TextEncoder, tmp_path / "encoder", TEXTS), expected, atol=1e-5, rtol=0)


def test_t5_embeds_with_its_encoder(tmp_path):
    tokenizer, config = tiny.make_tokenizer(), {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = transformers.T5EncoderModel(transformers.T5Config(vocab_size=len(tokenizer), **config)).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    expected = model(torch.tensor([tokenizer(TEXTS[0])["input_ids"]])).last_hidden_state.mean(1)
    assert_close(embed_items(TextEncoder, tmp_path, TEXTS[:1]), expected / expected.norm())


@pytest.mark.parametrize("name", ["clip", "vit_mae"])
def test_image_encoder_is_deterministic_and_distinguishes_images(name, tmp_path):
    fields = {"text_config": SIZES, "vision_config": IMAGE_SIZES} if name == "clip" else IMAGE_SIZES
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **fields)).save_pretrained(tmp_path)
    transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    images = [Image.effect_noise((40, 40), 60).convert("RGB") for _ in range(2)]
    embeddings = embed_items(PhotoEncoder, tmp_path, [*images, images[0].copy()])
    assert embeddings.shape == (3, 2 * 32 + 16)
    assert torch.equal(embeddings[0], embeddings[2])
    assert not torch.allclose(embeddings[0], embeddings[1], atol=1e-3)
