"""Vision-language models. The oracle is the whole PyTorch model, with a processor of its own."""

import json
import shutil

import numpy as np
import onnxruntime
import onnxruntime_genai as genai
import pytest
import tiny_transformers
import tiny_vision_language
import torch
import transformers
from helpers import assert_refused, cli, export_json, op_counts, snr
from hub_clients import card_lines, in_node
from tiny_vision_language import photograph

import export_model
from export_model.graph.builder import Builder
from export_model.models.transformers.vision_language.genai import GenaiFiles
from export_model.passes import packed_embeddings
from export_model.providers.lookup import host
from export_model.report.notes import collecting_notes
from export_model.runtime.text.export import TextExport
from export_model.runtime.text.generator import GenaiGenerator

CPU = ("--optimize-for", "cpu")
SLOW, FURTHER = pytest.mark.slow, [pytest.mark.slow, pytest.mark.exhaustive]
OPTIONS = {"llava": CPU, "idefics3": CPU, "gemma3-vl": CPU, "qwen3.5-vl": CPU}
GREEDY = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}


@pytest.fixture
def exported(tiny_export):
    """The PyTorch model, its processor, and the export's folder."""

    def load(name):
        source, folder, _ = tiny_export(name, *OPTIONS.get(name, ()))
        model = transformers.AutoModelForImageTextToText.from_pretrained(source)
        processor = tiny_transformers.MODELS[name]()[1]
        processor.tokenizer.padding_side = "left"
        return model, processor, folder

    return load


def chat(text, images):
    content = [*({"type": "image", "image": x} for x in images), {"type": "text", "text": text}]
    return [{"role": "user", "content": content}]


def batch(processor, *rows):
    """Each row is a text, and the numbers of its photographs."""
    texts, images = [text for text, _ in rows], [list(map(photograph, x)) for _, x in rows]
    if processor.chat_template:
        chats = list(map(chat, texts, images))
        texts = processor.apply_chat_template(chats, add_generation_prompt=True)
    images = images if any(images) else None
    return processor(text=texts, images=images, padding=True, return_tensors="pt")


@pytest.mark.parametrize(
    "name",
    [
        "llava",
        *(pytest.param(name, marks=SLOW) for name in ("gemma3-vl", "qwen3-vl")),
        *(
            pytest.param(name, marks=FURTHER)
            for name in ("idefics3", "qwen2.5-vl", "qwen3.5-vl", "paligemma", "gemma4-vl")
        ),
        pytest.param("internvl", marks=FURTHER),
    ],
)
def test_greedy_and_beam_search_give_the_same_tokens_with_images(exported, name):
    theirs, processor, folder = exported(name)
    ours = export_model.load_pipeline(folder).model
    rows = [("Why?", [0]), ("What tells these apart?", [1, 2]), ("And this one", [3])]
    batches = [rows] if name == "paligemma" else [[*rows, ("No image", [])], [("Only text", [])]]
    for inputs in (batch(processor, *rows) for rows in batches):
        for beams in (1, 3):
            settings = GREEDY | {"output_logits": True, "return_dict_in_generate": True}
            actual, expected = (
                x.generate(**inputs, **settings, num_beams=beams) for x in (ours, theirs)
            )
            assert actual.sequences.tolist() == expected.sequences.tolist()
            torch.testing.assert_close(actual.logits, expected.logits, atol=2e-4, rtol=0)
    # The seeded model does look: a photograph of the same size gets another reply.
    first, second = (theirs.generate(**batch(processor, ("Why?", [x])), **GREEDY) for x in (0, 4))
    assert first.shape == second.shape and not first.equal(second)


@pytest.mark.parametrize("name", ["llava", pytest.param("qwen3-vl", marks=SLOW)])
def test_a_plain_call_gives_every_logit_and_its_cache_goes_on(exported, name):
    theirs, processor, folder = exported(name)
    inputs, results = batch(processor, ("Look", [1, 3])), []
    for model in (export_model.load_pipeline(folder).model, theirs):
        first = model(**inputs, use_cache=True)
        second = model(input_ids=torch.tensor([[40, 41]]), cache=first.cache)
        results.append([first.logits.detach(), second.logits.detach()])
    torch.testing.assert_close(*results, atol=2e-4, rtol=0)


@SLOW
def test_image_tokens_that_see_later_ones_do_not_get_the_causal_kernel(exported):
    theirs, processor, folder = exported("gemma3-vl")
    inputs = batch(processor, ("Why?", [0]))
    causal = inputs | {"token_type_ids": torch.zeros_like(inputs["input_ids"])}
    assert (theirs(**inputs).logits - theirs(**causal).logits)[:, -1].abs().max() > 0.01
    assert "GroupQueryAttention" not in op_counts(folder)
    assert "GroupQueryAttention" in op_counts(exported("llava")[2])


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("qwen3-vl", marks=SLOW),
        *(
            pytest.param(name, marks=FURTHER)
            for name in ("qwen2-vl", "qwen2.5-vl", "qwen3.5-vl", "gemma3-vl-256", "gemma4-vl")
        ),
    ],
)
def test_onnxruntime_genai_gives_pytorchs_tokens_from_image_files(exported, name, tmp_path):
    theirs, processor, folder = exported(name)
    model = genai.Model(str(folder))
    for numbers in ([2], [1, 2], []):
        images, paths = list(map(photograph, numbers)), [f"{tmp_path}/{x}.png" for x in numbers]
        for image, path in zip(images, paths, strict=True):
            image.save(path)
        prompt = text = processor.apply_chat_template(
            chat("Why?", images), add_generation_prompt=True
        )
        files = genai.Images.open(*paths) if paths else None
        own = model.create_multimodal_processor()(prompt, images=files)
        if name == "gemma4-vl":  # as the report's note says
            text = text.replace("<|image|>", "\n\n<|image|>\n\n")
        inputs = processor(text=[text], images=[images] if images else None, return_tensors="pt")
        if name == "gemma4-vl" and images:  # it does not resize as Pillow does
            pixels = torch.tensor(own["pixel_values"].as_numpy())
            assert (pixels - inputs["pixel_values"]).abs().mean() < 0.5 / 255
            inputs["pixel_values"] = pixels
        (expected,) = theirs.generate(**inputs, **GREEDY).tolist()
        settings = genai.GeneratorParams(model)
        settings.set_search_options(max_length=len(expected), min_length=len(expected))
        generator = genai.Generator(model, settings)
        generator.set_inputs(own)
        logits = theirs(**inputs).logits[0, -1].detach()
        np.testing.assert_allclose(generator.get_logits().ravel(), logits, atol=2e-4)
        while not generator.is_done():
            generator.generate_next_token()
        assert generator.get_sequence(0).tolist() == expected


@SLOW
def test_onnxruntime_genai_takes_text_in_a_later_turn_and_refuses_an_image(exported, tmp_path):
    """It runs no vision graph then, and would embed the image's tokens as text."""
    theirs, processor, folder = exported("qwen3-vl")
    model, inputs = genai.Model(str(folder)), batch(processor, ("Why?", [2]))
    photograph(2).save(path := f"{tmp_path}/photo.png")
    prompt = processor.apply_chat_template(chat("Why?", [path]), add_generation_prompt=True)
    own = model.create_multimodal_processor()(prompt, images=genai.Images.open(path))
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.set_inputs(own)
    generator.append_tokens([40, 41])
    first = theirs(**inputs, use_cache=True)
    logits = theirs(input_ids=torch.tensor([[40, 41]]), cache=first.cache).logits[0, -1]
    np.testing.assert_allclose(generator.get_logits().ravel(), logits.detach(), atol=2e-4)
    with pytest.raises(RuntimeError, match="first prompt only"):
        generator.set_inputs(own)


@SLOW
@pytest.mark.parametrize("broken", ["vision", "embedding", "decoder"])
def test_graphs_for_onnxruntime_genai_that_differ_are_left_out(
    exported, broken, tmp_path, monkeypatch
):
    theirs, processor, folder = exported("qwen3-vl")
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("genai_*"))
    edits = {"vision": "pack_features", "embedding": "pack_embeddings"}
    edit = getattr(packed_embeddings, name := edits.get(broken, "unpack_embeddings"))

    def with_operands_swapped(model, *args):
        """The graph still runs, with the embedding and the deepstack features mixed up."""
        before = set(model.graph)
        edit(model, *args)
        added = [node for node in model.graph if node not in before]
        if broken == "decoder":
            first = next(node for node in added if node.op_type == "Slice")
            first.replace_input_with(1, Builder(first).const([32]))
            first.replace_input_with(2, Builder(first).const([64]))
        else:
            (node,) = (node for node in added if node.op_type == "Concat")
            for index, value in enumerate(node.inputs[::-1]):
                node.replace_input_with(index, value)

    monkeypatch.setattr(packed_embeddings, name, with_operands_swapped)
    example = dict(np.load(copy / "reference" / "inputs_0.npz"))
    with collecting_notes() as notes:
        files = GenaiFiles.plan(theirs, processor, example)
        files.write(copy, host(), export_model.read_report(copy))
    (note,) = notes
    assert f"in genai_{broken}.onnx" in note and "has an SNR of" in note
    assert not list(copy.glob("genai_*"))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("llava", "no image processor for the type 'llava'"),
        pytest.param("gemma3-vl", "gives every image 256 tokens", marks=SLOW),
    ],
)
def test_the_report_says_why_onnxruntime_genai_cannot_run_a_model(exported, name, cause):
    folder = exported(name)[2]
    assert any(cause in note for note in export_model.read_report(folder).notes)
    assert not list(folder.glob("genai_*"))


def test_the_pipeline_and_the_command_take_no_image_one_or_several(exported, tmp_path):
    theirs, processor, folder = exported("llava")
    pipeline = export_model.load_pipeline(folder)
    assert isinstance(pipeline, transformers.ImageTextToTextPipeline)
    for numbers in ([], [0], [1, 2]):
        inputs = batch(processor, ("Why?", numbers))
        tokens = theirs.generate(**inputs, max_new_tokens=12)[0, inputs["input_ids"].shape[1] :]
        expected = processor.decode(tokens, skip_special_tokens=True)
        messages = chat("Why?", map(photograph, numbers))
        (answer,) = pipeline(text=messages, max_new_tokens=12, return_full_text=False)
        assert expected and answer["generated_text"] == expected
        flags = []
        for number in numbers:
            photograph(number).save(path := tmp_path / f"{number}.png")
            flags += ["--image", path]
        printed = export_json("generate", folder, *flags, "--prompt", "Why?", "--max-tokens", 12)
        assert printed == {"text": expected}


def test_the_three_graphs_run_by_themselves_and_store_a_tied_table_once(exported):
    theirs, processor, folder = exported("llava")
    inputs = batch(processor, ("Why?", [0]))
    vision, embedding, decoder = (
        export_model.load(folder / x) for x in ("vision", "embedding", "")
    )
    features = vision(pixel_values=inputs["pixel_values"].numpy())
    embeddings = embedding(features, input_ids=inputs["input_ids"].numpy())
    empty = {x.name: np.zeros((1, 2, 0, 16), np.float32) for x in decoder.inputs[3:]}
    mask = inputs["attention_mask"].numpy()
    outputs = decoder(embeddings | empty, attention_mask=mask, position_ids=mask.cumsum(1) - 1)
    np.testing.assert_allclose(outputs["logits"], theirs(**inputs).logits.detach(), atol=2e-4)
    table = theirs.get_input_embeddings().weight.detach().numpy()
    data = b"".join(path.read_bytes() for path in folder.rglob("*.onnx*"))
    assert data.count(table[5:7].tobytes()) + data.count(table.T[5].tobytes()) == 1
    assert export_model.validate(folder).passed


def test_what_an_export_cannot_do_is_refused(exported, tmp_path):
    _, processor, folder = exported("llava")
    model, inputs = export_model.load_pipeline(folder).model, batch(processor, ("Why?", [0]))
    ids, pixels = inputs["input_ids"], inputs["pixel_values"]
    for phrase, arguments in {
        "has 16 image tokens, and the images give 32": {"pixel_values": torch.cat([pixels] * 2)},
        "no video": {"pixel_values_videos": pixels},
        "vision_feature_layer": {"pixel_values": pixels, "vision_feature_layer": 0},
    }.items():
        with pytest.raises(export_model.InputError, match=phrase):
            model(input_ids=ids, **arguments)
    photograph(0).save(image := tmp_path / "a.png")
    assert_refused(cli("generate", folder, "--image", image), "Add --prompt")
    result = cli("generate", folder, "--image", image, "--prompt", "<image><image>")
    assert_refused(result, "image token")
    assert_refused(cli("validate", folder, "--inputs", image), "only at export")


@pytest.mark.node
@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(name, marks=SLOW) for name in ("llava", "gemma3-vl", "qwen3-vl")),
        *(pytest.param(name, marks=FURTHER) for name in ("qwen2-vl", "qwen2.5-vl", "qwen3.5-vl")),
    ],
)
def test_transformers_js_gives_pytorchs_tokens_with_an_image_and_without(exported, name, tmp_path):
    theirs, processor, folder = exported(name)
    package = export_model.package([folder], tmp_path / "repo")
    assert any("resizes images with other code" in note for note in package.notes)
    assert not list(package.folder.glob("genai_*"))
    photograph(0).save(photo := tmp_path / "photo.png")
    code = card_lines(tmp_path / "repo", "js").replace("photo.png", str(photo))
    alone = 'await model.generate({ ...processor.tokenizer("Only text"), max_new_tokens: 20 })'
    tokens, pixels, text_only = in_node(code, f"[tokens, inputs.pixel_values, {alone}]")
    inputs = batch(processor, ("What is in this picture?", [0]))
    assert snr(np.array(pixels), inputs["pixel_values"].numpy()) > 10
    inputs["pixel_values"] = torch.tensor(pixels)
    assert tokens == theirs.generate(**inputs, max_new_tokens=20).tolist()
    ids = processor.tokenizer("Only text", return_tensors="pt")
    assert text_only == theirs.generate(**ids, max_new_tokens=20).tolist()


@pytest.mark.node
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("llava", marks=SLOW),
        pytest.param("qwen3.5-vl", marks=SLOW),
        *(pytest.param(name, marks=FURTHER) for name in ("gemma3-vl", "qwen3-vl")),
    ],
)
def test_transformers_js_runs_the_packaged_text_model(tiny_export, name, tmp_path):
    source, folder, _ = tiny_export(name, "--task", "text-generation")
    export_model.package([folder], tmp_path / "repo")
    alone = 'await pipe.model.generate({ ...pipe.tokenizer("Only text"), max_new_tokens: 20 })'
    code = card_lines(tmp_path / "repo", "js")
    tokens, ((reply,),) = in_node(code, f"[{alone}, result.map((x) => x.generated_text.slice(1))]")
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(source)
    processor = tiny_transformers.MODELS[name]()[1]
    ids = processor.tokenizer("Only text", return_tensors="pt")
    assert tokens == theirs.generate(**ids, max_new_tokens=20).tolist()
    assert (
        tokens
        == export_model.load_pipeline(folder).model.generate(**ids, max_new_tokens=20).tolist()
    )
    inputs = batch(processor, ("Why is the sky blue?", []))
    expected = theirs.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :]
    assert reply["content"] == processor.decode(expected, skip_special_tokens=True)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_gemma_4s_text_model_is_not_packaged(tiny_export, tmp_path):
    """transformers.js would look for an embedding graph."""
    folder = tiny_export("gemma4-vl", "--task", "text-generation")[1]
    assert_refused(cli("package", folder, "-o", tmp_path / "repo"), "of the type 'gemma4_text'")


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "cause"), [("paligemma", "passes no token types"), ("internvl", "only for the types")]
)
def test_what_transformers_js_cannot_run_is_not_packaged(exported, name, cause, tmp_path):
    assert_refused(cli("package", exported(name)[2], "-o", tmp_path / "repo"), cause)


@SLOW
@pytest.mark.node
def test_transformers_js_runs_a_packaged_model_on_tiles(exported, tmp_path):
    theirs, processor, folder = exported("idefics3")
    export_model.package([folder], tmp_path / "repo")
    photograph(0).save(photo := tmp_path / "photo.png")
    code = card_lines(tmp_path / "repo", "js").replace("photo.png", str(photo))
    given = "inputs.input_ids, inputs.pixel_values, inputs.pixel_attention_mask"
    tokens, ids, pixels, mask = map(torch.tensor, in_node(code, f"[tokens, {given}]"))
    inputs = batch(processor, ("What is in this picture?", [0]))
    assert ids.equal(inputs["input_ids"]) and pixels.shape[1] == 5
    assert snr(pixels.numpy(), inputs["pixel_values"].numpy()) > 10  # it resizes in its own way
    expected = theirs.generate(
        input_ids=ids, pixel_values=pixels, pixel_attention_mask=mask, max_new_tokens=20
    )
    assert tokens.tolist() == expected.tolist()
    # A tile of zeros is padding.
    session = onnxruntime.InferenceSession(tmp_path / "repo/onnx/vision_encoder.onnx")
    inputs = batch(processor, ("Why?", [1]), ("Why?", [0, 2]))
    tiles = {"pixel_values": inputs["pixel_values"]}
    tiles["pixel_attention_mask"] = inputs["pixel_attention_mask"].bool()
    (features,) = session.run(None, {name: x.numpy() for name, x in tiles.items()})
    expected = torch.cat(theirs.get_image_features(**tiles).pooler_output)
    np.testing.assert_allclose(features, expected.detach(), atol=1e-4)


@SLOW
@pytest.mark.parametrize("name", ["gemma3-vl", "qwen3-vl"])
def test_bench_times_the_decoder(exported, name, monkeypatch):
    monkeypatch.setattr("export_model.runtime.timing.matmul_gflops", lambda *_: 1.0)
    assert export_json("bench", exported(name)[2], "--runs", 1)["generated_tokens"] == 64


@SLOW
def test_the_text_model_alone_keeps_a_prompt_that_its_template_takes_only_in_parts(tiny_export):
    source, folder, report = tiny_export("llava", "--task", "text-generation")
    assert not report["components"] and (folder / "genai_config.json").is_file()
    model, processor = tiny_vision_language.llava()
    inputs = batch(processor, ("Why is that?", []))
    tokens = type(model).from_pretrained(source).generate(**inputs, max_new_tokens=12)
    expected = processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    printed = export_json("generate", folder, "--prompt", "Why is that?", "--max-tokens", 12)
    assert printed == {"text": expected}
    in_genai = GenaiGenerator(TextExport.at(folder), None, 0, max_tokens=12)
    with pytest.warns(UserWarning, match="cut off"):
        assert in_genai.complete("Why is that?", len) == expected


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_quantized_decoder_is_judged_on_replies_about_your_images(tmp_path):
    (tmp_path / "photos").mkdir()
    for index in range(6):
        photograph(index).save(tmp_path / "photos" / f"{index}.png")
    source = tiny_transformers.saved("qwen3-vl", tmp_path / "model")
    flags = "--int8", *CPU, "--inputs", tmp_path / "photos", "-o", tmp_path / "out"
    report = export_json("transformers", "--model", source, *flags)
    assert "replies about images" in json.dumps(report["validation"])
    for part in (report, report["components"]["vision"]):
        assert any("your 6 images" in note for note in part["notes"])


def test_what_cannot_be_exported_is_refused_with_its_cause(tmp_path):
    def export(*flags):
        return cli("transformers", "--model", tmp_path / "model", "-o", tmp_path / "out", *flags)

    source = tiny_transformers.saved("llava", tmp_path / "model")
    settings = json.loads((source / "processor_config.json").read_text())
    (source / "processor_config.json").write_text(json.dumps(settings | {"patch_size": 16}))
    assert_refused(export(), "fails on what its own processor gives")
    if not transformers.utils.is_torchvision_available():
        settings["image_processor"]["image_processor_type"] = "Lfm2VlImageProcessor"
        (source / "processor_config.json").write_text(json.dumps(settings))
        assert_refused(export(), "needs torchvision")
    (source / "processor_config.json").unlink()
    assert_refused(export("--task", "image-text-to-text"), "has no image processor")
    shutil.rmtree(source)
    transformers.MllamaConfig(architectures=["MllamaForConditionalGeneration"]).save_pretrained(
        source
    )
    assert_refused(export("--task", "image-to-text"), "cannot be divided", "--task text-generation")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_tower_that_computes_with_an_images_size_in_python_is_refused(tmp_path):
    source = tiny_transformers.saved("llava-next", tmp_path / "model")
    result = cli("transformers", "--model", source, "-o", tmp_path / "out")
    assert_refused(result, "vision tower", "select_best_resolution", "--task text-generation")
