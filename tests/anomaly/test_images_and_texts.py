"""Tests of the detector on image directories and free text."""

import json

import datasets
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from PIL import Image
from sklearn.datasets import load_digits, load_sample_images
from transformers import BertModel, ViTConfig, ViTImageProcessorPil, ViTModel

from wiener_bert import AnomalyDetector, convert_bert
from wiener_bert.anomaly import images as image_loading
from wiener_bert.anomaly.images import open_image

DIGITS = load_digits()
ONE_AMONG_ZEROS = (15 * np.concatenate([DIGITS.images[DIGITS.target == 0][:59], DIGITS.images[1:2]])).astype(np.uint8)


@pytest.fixture(scope="module")
def vision_encoder(tmp_path_factory):
    directory = tmp_path_factory.mktemp("vit")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    convert_bert(ViTModel(ViTConfig(image_size=32, patch_size=8, **sizes))).save_pretrained(directory)
    ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(directory)
    return directory


def make_color_images(count=40):
    """Return red images, except that the last one is blue."""
    colors = np.random.default_rng(0).normal([200, 60, 40], 10, (count, 1, 1, 3))
    colors[-1] = [30, 60, 200]
    return (colors + np.random.default_rng(1).normal(0, 10, (count, 20, 30, 3))).clip(0, 255).astype(np.uint8)


def save_images(arrays, directory):
    directory.mkdir(exist_ok=True)
    paths = [directory / f"{index:02}.png" for index in range(len(arrays))]
    for array, path in zip(arrays, paths, strict=True):
        Image.fromarray(array).save(path)
    return paths


@pytest.mark.parametrize("kind", ["small and gray", "photographs"])
def test_images_score_equally_in_any_container(kind, vision_encoder, tmp_path):
    arrays, encoder = (make_color_images(), vision_encoder) if kind == "photographs" else (ONE_AMONG_ZEROS, None)
    paths = save_images(arrays, tmp_path / "images")
    detector = AnomalyDetector(steps=20, encoder=encoder).fit(paths)
    assert detector.decision_scores_.argmax() == len(paths) - 1
    assert detector.explain(paths[:2]).shape == ((2, 1) if encoder else (2, 8, 8))
    detector.save_pretrained(tmp_path / "model")
    loaded = AnomalyDetector.from_pretrained(tmp_path / "model")
    names = list(map(str, paths))
    dataset = datasets.Dataset.from_dict({"image": names, "label": range(len(paths))}).cast_column(
        "image", datasets.Image()
    )
    images = [Image.fromarray(array) for array in arrays]
    for same in (tmp_path / "images", names, images, arrays, list(arrays), dataset):
        assert (loaded.decision_function(same) == detector.decision_scores_).all()
    assert loaded.decision_function(paths[5:6]) == detector.decision_scores_[5]


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("RGB", "JPEG"),
        ("RGBA", "PNG"),
        ("P", "GIF"),
        ("CMYK", "JPEG"),
        ("LA", "PNG"),
        ("I;16", "PNG"),
        ("F", "TIFF"),
        ("RGB", "WEBP"),
    ],
)
def test_every_mode_decodes_to_same_image(mode, kind, tmp_path):
    levels = np.tile(np.linspace(0, 255, 40), (20, 1)).round()
    high_depth = {"I;16": (257 * levels).astype(np.uint16), "F": (levels / 255).astype(np.float32)}
    image = (
        Image.fromarray(high_depth[mode])
        if mode in high_depth
        else Image.fromarray(levels.astype(np.uint8)).convert(mode)
    )
    image.save(tmp_path / "image", kind)
    assert np.abs(np.asarray(open_image(tmp_path / "image", 224)) - levels[..., None]).mean() < 3


def test_image_is_rotated_and_composited_on_white(tmp_path):
    image, exif = Image.new("RGBA", (4, 2), (0, 0, 0, 0)), Image.Exif()
    image.putpixel((0, 0), (255, 0, 0, 255))
    exif[0x0112] = 6  # EXIF orientation 6 rotates the image by 90 degrees.
    image.save(tmp_path / "a.png", exif=exif)
    upright = open_image(tmp_path / "a.png", 224)
    assert (upright.size, upright.getpixel((1, 0)), upright.getpixel((0, 0))) == ((2, 4), (255, 0, 0), (255, 255, 255))


@pytest.mark.filterwarnings("always")
def test_directory_with_unreadable_files_produces_scores_and_gallery(detect, vision_encoder, tmp_path, monkeypatch):
    directory, scores, report = tmp_path / "photos", tmp_path / "scores.csv", tmp_path / "report.html"
    paths = save_images(make_color_images(), directory)
    paths[3].write_bytes(paths[3].read_bytes()[:200])
    Image.new("RGB", (200, 200)).save(paths[7])
    monkeypatch.setattr(image_loading, "MAX_PIXELS", 100 * 100)
    paths[-1].rename(directory / "<b>.PNG")
    for other in ("notes.txt", "._00.png"):
        (directory / other).write_text("not an image")
    printed = detect(
        directory, "--encoder", vision_encoder, "--steps", 1, "--output", scores, "--report", report, "--top", 4
    )
    assert "03.png' cannot be read" in printed.err
    assert "Skipped 1 of the files" in printed.err
    written = pd.read_csv(scores).set_index("file")
    assert list(written.index) == [*(path.name for path in paths[:-1]), "<b>.PNG"]
    assert written.loc[["03.png", "07.png", "<b>.PNG"], "is_anomaly"].all()
    assert "too large" in written.loc["07.png", "reasons"]
    page = report.read_text()
    assert (page.count("data:image/jpeg"), page.count("<b>")) == (2 * 5, 0)


def test_array_file_of_color_images_is_scored(detect, vision_encoder, tmp_path):
    np.save(tmp_path / "a.npy", make_color_images())
    assert "\nrow 40 " in detect(tmp_path / "a.npy", "--encoder", vision_encoder, "--steps", 1, "--top", 1).out


def test_mismatched_input_or_encoder_raises_error(detect, vision_encoder, tmp_path):
    assert "contains no images" in detect(tmp_path, status=1).err
    with pytest.raises(ValueError, match="not a model for texts"):
        AnomalyDetector(encoder=vision_encoder).fit([f"this is text number {row}" for row in range(20)])
    with pytest.raises(ValueError, match="fitted on images"):
        AnomalyDetector(encoder=vision_encoder, steps=1).fit(make_color_images()).predict(np.ones((3, 1)))


def test_modified_encoder_is_rejected(tmp_path):
    texts = [" ".join(np.random.default_rng(row).choice(["good", "bad", "a", "film"], 8)) for row in range(30)]
    tiny.make_tokenizer().save_pretrained(tmp_path / "encoder")
    BertModel(tiny.make_stock_config()).save_pretrained(tmp_path / "encoder")
    AnomalyDetector(encoder=tmp_path / "encoder", steps=1).fit(texts).save_pretrained(tmp_path / "model")
    BertModel(tiny.make_stock_config()).save_pretrained(tmp_path / "encoder")
    with pytest.raises(ValueError, match="has changed"):
        AnomalyDetector.from_pretrained(tmp_path / "model").predict(texts)


def test_default_encoder_finds_flower_among_buildings():
    temple, flower = load_sample_images().images
    crops = [temple[100 + 3 * step : 300 + 3 * step, 60 + 5 * step : 260 + 5 * step] for step in range(11)]
    assert AnomalyDetector(steps=1).fit([flower, *crops]).decision_scores_.argmax() == 0


def test_text_column_is_scored_with_other_columns(detect, tmp_path):
    subjects, faults = (
        ["card", "payment", "transfer", "refund", "deposit"],
        ["failed", "is missing", "was declined", "is late"],
    )
    texts = [
        f"{opening} my {subject} {fault}"
        for opening in ("Hello,", "Help me,", "It seems", "Since Monday")
        for subject in subjects
        for fault in faults
    ]
    frame = pd.DataFrame({"message": texts, "amount": np.random.default_rng(0).uniform(10, 90, len(texts)).round(2)})
    frame.loc[11, "message"], frame.loc[30, "amount"] = "Simmer the onions in butter until golden", 5000
    frame.to_csv(tmp_path / "in.csv", index=False)
    printed = detect(
        tmp_path / "in.csv", "--top", 2, "--steps", 1, "--model", tmp_path / "model", "--report", tmp_path / "r.html"
    )
    assert "text: message" in printed.err
    assert [line.split()[1] for line in printed.out.splitlines()[-2:]] == ["31", "12"]
    assert "A similar normal row" in (tmp_path / "r.html").read_text()
    encoder = json.loads((tmp_path / "model/detector.json").read_text())["schema"]["columns"][0]["encoder"]
    assert (encoder["name"], len(encoder["revision"])) == ("sentence-transformers/all-MiniLM-L6-v2", 40)
    loaded = AnomalyDetector.from_pretrained(tmp_path / "model")
    np.testing.assert_allclose(loaded.decision_function(frame[11:12]), loaded.decision_scores_[11], 1e-4)


def test_encoder_download_is_logged_and_skipped_for_tables(hub, caplog):
    AnomalyDetector(steps=1).fit(np.random.default_rng(0).normal(size=(20, 2)))
    assert caplog.text == ""
    with pytest.raises(OSError, match="me/encoder"):
        AnomalyDetector(encoder="me/encoder").fit([f"this is text number {row}" for row in range(20)])
    assert "Downloading me/encoder" in caplog.text


def test_any_batch_of_texts_can_be_scored():
    detector = AnomalyDetector(steps=1).fit([f"the parcel number {number} arrived late" for number in range(20)])
    texts = [None, "see photo.png", "where is my parcel"]
    single_scores = [detector.decision_function([text])[0] for text in texts]
    assert single_scores == pytest.approx(detector.decision_function(texts), abs=1e-3)
    assert detector.predict([]).shape == (0,)


def test_gallery_includes_image_with_extreme_aspect_ratio(detect, vision_encoder, tmp_path):
    save_images([*make_color_images(12), np.full((2, 2000, 3), 200, np.uint8)], tmp_path / "photos")
    report = tmp_path / "report.html"
    detect(tmp_path / "photos", "--encoder", vision_encoder, "--steps", 1, "--top", 13, "--report", report)
    assert report.read_text().count("Heat map") >= 13


@pytest.mark.parametrize(("factor", "dtype"), [(16, np.uint16), (4, np.uint16), (1, np.int32), (16, np.float32)])
def test_pixel_levels_are_preserved_at_every_bit_depth(factor, dtype, tmp_path):
    gradient = np.tile(np.arange(256), (4, 1))
    Image.fromarray((gradient * factor).astype(dtype)).save(tmp_path / "image.tif")
    assert np.abs(np.asarray(open_image(tmp_path / "image.tif", 224)) - gradient[..., None]).max() <= 1


def test_error_names_suffix_without_decoder(detect, tmp_path):
    (tmp_path / "IMG_0001.heic").touch()
    assert "no decoder for .HEIC" in detect(tmp_path, status=1).err


def test_surface_defect_is_found_located_and_accepted(tmp_path):
    textures = np.random.default_rng(0).normal(130, 12, (24, 112, 112, 1)).repeat(3, 3).astype(np.uint8)
    textures[5, 20:24, 70:100] = 20
    paths = save_images(textures, tmp_path)
    detector = AnomalyDetector(steps=1).fit(paths)
    assert detector.decision_scores_.argmax() == 5
    (heat_map,) = detector.compute_heat_maps(paths[5:6])
    y, x = np.array(np.unravel_index(heat_map.argmax(), heat_map.shape)) * 112 / len(heat_map)
    assert (10 <= y <= 28, 63 <= x <= 105) == (True, True)
    issues = detector.find_issues(paths[5:6])
    assert issues[["row", "column", "value"]].to_numpy().tolist() == [[0, "image", str(paths[5])]]
    assert detector.accept_issues(issues).find_issues(paths[5:6]).empty
