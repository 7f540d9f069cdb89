"""`--inputs` with a file of sentences or a folder of images."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from helpers import assert_close, assert_refused, cli, export_json
from PIL import Image

from export_model.data.corpus import Split, extract_corpus, read_pixels
from export_model.errors import InputError

SENTENCES = ["aa", "bbb", "c c", "dd d", "eeeee", "naïve f"]
GRAYS = [10, 50, 90, 130, 170, 210]


@pytest.fixture
def sentences(tmp_path):
    (tmp_path / "own.txt").write_text("\n".join(SENTENCES), "utf-8")
    return tmp_path / "own.txt"


@pytest.fixture
def images(tmp_path):
    (tmp_path / "photos" / "more").mkdir(parents=True)
    for gray, place in zip(
        GRAYS, ["a.png", "b.PNG", "c.bmp", "d.png", "e.tif", "more/f.png"], strict=True
    ):
        Image.new("RGB", (40, 30 + gray), (gray,) * 3).save(tmp_path / "photos" / place)
    (tmp_path / "photos" / "._a.png").write_bytes(b"what macOS leaves")
    (tmp_path / "photos" / "labels.csv").write_text("a.png,cat")
    return tmp_path / "photos"


def validated(folder, name):
    return [np.load(path)[name] for path in sorted(folder.glob("reference/inputs_*.npz"))]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "  \n\n", "\r"])
def test_sentences_are_the_same_however_they_were_saved(tmp_path, encoding, ending):
    (tmp_path / "own.TXT").write_bytes(ending.join([*SENTENCES, "aa", ""]).encode(encoding))
    assert extract_corpus([tmp_path / "own.TXT"])[1].texts == SENTENCES


def test_no_sentence_is_in_two_splits(sentences):
    splits = [extract_corpus([sentences])[1].for_split(split).texts for split in Split]
    assert all(splits) and sorted(text for texts in splits for text in texts) == SENTENCES


@pytest.mark.parametrize(
    ("data", "phrase"),
    [(b" \n", "is empty"), (b"a\nb\na", "too few"), ("é\nb\nc".encode("cp1252"), "not Unicode")],
)
def test_a_useless_text_file_is_refused(tmp_path, data, phrase):
    (tmp_path / "own.txt").write_bytes(data)
    with pytest.raises(InputError, match=phrase):
        extract_corpus([tmp_path / "own.txt"])


def test_an_image_is_the_same_however_it_was_saved(tmp_path):
    levels = np.random.default_rng(0).integers(256, size=(6, 4), dtype=np.uint8)
    plain, turned = Image.fromarray(levels), Image.Exif()
    turned[0x0112] = 6  # as a phone that was held upright writes
    plain.save(tmp_path / "gray.png")
    plain.convert("RGBA").save(tmp_path / "alpha.png")
    plain.convert("P").save(tmp_path / "palette.png")
    plain.convert("CMYK").save(tmp_path / "print.tif")
    plain.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "phone.png", exif=turned)
    Image.fromarray(levels.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    for path in tmp_path.iterdir():
        assert_close(read_pixels(path, 3, 6, 4), np.stack([levels / 127.5 - 1] * 3))


def test_a_text_model_is_validated_on_the_sentences_that_were_held_out(tmp_path, sentences):
    tokenizer, folder = tiny.clip_tokenizer(), tiny.saved(tiny.clip(), tmp_path / "clip")
    tokenizer.save_pretrained(folder)
    options = ["--model", folder, "--inputs", sentences, "-o", tmp_path / "out", "--int8"]
    report = export_json("transformers", *options)
    assert any("your 6 sentences" in note for note in report["notes"])
    rows = [row for ids in validated(tmp_path / "out", "input_ids") for row in ids]
    seen = {tokenizer.decode(row, skip_special_tokens=True) for row in rows}
    assert "c c" in seen and not {"aa", "bbb", "dd d", "eeeee"} & seen


def test_images_reach_a_classifier_as_its_processor_would_give_them(tmp_path, images):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_hidden_layers=1, **sizes)
    folder = tiny.saved(transformers.ViTForImageClassification(config), tmp_path / "vit")
    (folder / "preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor", "size": 16, "do_normalize": true,'
        ' "image_mean": [0.4, 0.4, 0.4], "image_std": [0.2, 0.2, 0.2]}'
    )
    export_json("transformers", "--model", folder, "--inputs", images, "-o", tmp_path / "out")
    flat = [
        x for batch in validated(tmp_path / "out", "pixel_values") for x in batch if x.std() < 1e-4
    ]
    assert {round((x.mean() * 0.2 + 0.4) * 255) for x in flat} == {90, 210}


def test_a_corpus_that_a_model_cannot_take_is_refused(tmp_path, unet_folder, sentences, images):
    def command(given, *model):
        return cli(*model, "--inputs", given, "-o", tmp_path / "out")

    unet = ("diffusers-unet", "--model", unet_folder)
    assert_refused(command(sentences, *unet), "has sentences", "takes no text")
    assert_refused(command(images, *unet), "has images", "no gray or RGB images")
    assert_refused(command(unet_folder, *unet), "holds no images")
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)), tmp_path / "own.pt2")
    assert_refused(command(sentences, tmp_path / "own.pt2"), "your own model")
    encoder = tiny.saved(tiny.vae(), tmp_path / "vae")
    (images / "c.bmp").write_bytes(b"cut off")
    result = command(images, "diffusers-vae-encoder", "--model", encoder)
    assert_refused(result, "c.bmp cannot be read")
