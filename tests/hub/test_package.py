"""`package`, and its repositories in the real clients. One file, so that each export is made once."""

import dataclasses
import functools
import json
import re
import runpy
import shutil

import hub_clients
import huggingface_hub
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import transformers as tf
from chromium import CHROMIUM, answer_of
from helpers import answer, assert_close, assert_refused, cli, contents, export_json, snr
from hub_clients import ROOT, card_lines, in_node, in_optimum
from hub_sources import HEADS, SOURCES, word_pieces
from markdown_it import MarkdownIt
from PIL import Image
from sentence_transformers import SentenceTransformer

import export_model
from export_model.folder.reports import write_report
from export_model.hub import graphs, optimum, sentence_transformers, transformers_js
from export_model.hub.exports import open_exports
from export_model.report import Port

TEXTS = ["I loved it.", "The plot was slow, but the acting was good."]
PROMPT = "Why is the sky blue?"
CPU, TEXT = ("--optimize-for", "cpu"), ("--task", "text-generation")
IMAGE_FEATURES = ("--task", "image-feature-extraction")
REPOSITORIES = {
    "mean": [(), ("--int8",)],
    "llama": [CPU, ("--int4", *CPU)],
    "bart": [TEXT],
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @functools.cache
    def saved(name):
        torch.manual_seed(0)
        folder = tmp_path_factory.mktemp("private-folder") / name
        SOURCES[name](folder)
        return folder

    return saved


@pytest.fixture(scope="module")
def export(source, tmp_path_factory):
    @functools.cache
    def made(name, *options):
        folder = tmp_path_factory.mktemp("private-folder") / name
        export_json(
            "transformers", "--model", source(name), "--provider=cpu", "-o", folder, *options
        )
        return folder

    return made


@pytest.fixture(scope="module")
def repository(export, tmp_path_factory):
    @functools.cache
    def made(name, *options):
        folders = [
            export(name, *x) for x in ([options] if options else REPOSITORIES.get(name, [()]))
        ]
        return export_model.package(folders, tmp_path_factory.mktemp("hub") / "repository").folder

    return made


def edited(folder, copy, files=(), **fields):
    """A copy of an export, as if it had been written with these files and report fields."""
    shutil.copytree(folder, copy)
    for name, changes in dict(files).items():
        (copy / name).write_text(json.dumps(json.loads((copy / name).read_text()) | changes))
    write_report(copy, dataclasses.replace(export_model.read_report(copy), **fields))
    return copy


def test_the_layout_has_the_usual_names_and_nothing_private(export, source, tmp_path):
    result = export_json(
        "package", export("mean", "--int8"), export("mean"), "-o", tmp_path / "repo"
    )
    files = {name.as_posix(): data for name, data in contents(tmp_path / "repo").items()}
    graph_files = ["model.onnx", "model_quantized.onnx"]
    assert files.keys() == {
        *("README.md", "LICENSE", "export_model.json", "config.json", "tokenizer.json"),
        *("tokenizer_config.json", "modules.json", "sentence_bert_config.json"),
        *("config_sentence_transformers.json", "1_Pooling/config.json"),
        *(f"onnx/{name}{end}" for name in graph_files for end in ("", "_data")),
    }
    assert [name for name, data in files.items() if b"private-folder" in data] == []
    assert json.loads(files["export_model.json"]) | {"folder": result["folder"]} == result
    assert json.loads(files["config.json"])["transformers.js_config"] == {
        "dtype": "fp32",
        "use_external_data_format": dict.fromkeys(graph_files, 1),
    }
    card = huggingface_hub.RepoCard(files["README.md"].decode())
    assert card.data["license"] == "apache-2.0" and "base_model" not in card.data
    assert card.data["pipeline_tag"] == "sentence-similarity"
    for each in result["exports"]:
        assert each["packaged_verdict"].startswith("Passed")
        assert f"| {each['precision']} | {each['verdict'][:30]}" in card.text
    assert "| sequence | at most 96 |" in card.text
    original = SentenceTransformer(str(source("mean")), device="cpu")
    tokens = tf.AutoTokenizer.from_pretrained(tmp_path / "repo")(TEXTS, padding=True)
    names = ["input_ids", "attention_mask", "token_type_ids"]
    states = answer(tmp_path / "repo/onnx/model.onnx", *map(tokens.get, names))
    assert_close(states[1], original.encode(TEXTS[1], output_value="token_embeddings"), 1e-4)


def test_a_package_is_replaced_unless_that_would_lose_something(export, repository, tmp_path):
    output = shutil.copytree(repository("mean"), tmp_path / "repo")
    for name in (".git/HEAD", "README.md", "onnx/theirs.onnx"):
        copy = shutil.copytree(output, tmp_path / "copy")
        (copy / name).parent.mkdir(exist_ok=True)
        with (copy / name).open("a") as file:
            file.write("mine")
        before = contents(copy)
        result = cli("package", export("mean"), "-o", copy)
        assert_refused(result, name.removesuffix("/HEAD"), "Nothing was changed")
        assert contents(copy) == before
        shutil.rmtree(copy)
    for folder in (export("mean"), export("mean") / "repo"):
        assert_refused(cli("package", export("mean"), "-o", folder), "is inside, the export")
    assert_refused(cli("package", export("mean"), "-o", export("mean", "--int8")), "did not write")
    export_model.package(str(export("mean", "--int8")), output)
    assert [path.name for path in output.glob("onnx/*.onnx")] == ["model_quantized.onnx"]
    assert '"dtype": "q8"' in (output / "config.json").read_text()
    assert [path.name for path in tmp_path.iterdir()] == ["repo"]


def test_a_wrong_edit_fails_and_leaves_the_earlier_package(
    export, repository, tmp_path, monkeypatch
):
    """The kernel's own rotation is wrong for a padded batch once it has lost its token counts."""
    output = shutil.copytree(repository("mean"), tmp_path / "repo")
    monkeypatch.setattr(graphs, "_unfuse_rotary_embedding", lambda node: None)
    result = cli("package", export("llama", *CPU), "-o", output)
    assert_refused(result, "Validation failed", "Nothing was packaged", status=1)
    assert contents(output) == contents(repository("mean"))


def test_exports_that_do_not_belong_together_are_refused(export, small_export, tmp_path):
    folder, int8 = export("mean"), export("mean", "--int8")
    report = export_model.read_report(int8)
    revised = dataclasses.replace(report.source, revision="abc")
    failed = dataclasses.replace(report.validation, passed=False)
    damaged = shutil.copytree(int8, tmp_path / "damaged")
    (damaged / "tokenizer.json").write_text("{}")
    for other, phrase, status in [
        (folder, "are both fp32", 2),
        (export("llama", *CPU), "one is of mean, and the other of llama", 2),
        (edited(int8, tmp_path / "a", source=revised), "revision", 2),
        (edited(int8, tmp_path / "b", {"config.json": {"x": 1}}), "their config.json differs", 2),
        (edited(int8, tmp_path / "c", validation=failed), "failed its validation", 1),
        (edited(int8, tmp_path / "d", validation=None), "was not validated", 2),
        (edited(int8, tmp_path / "e", source_sha256=None), "did not record which weights", 2),
        (damaged, "changed since they were validated: tokenizer.json", 2),
        (small_export, "of the kind module", 2),
        (tmp_path / "absent", "There is no folder", 2),
    ]:
        assert_refused(
            cli("package", folder, other, "-o", tmp_path / "repo"), phrase, status=status
        )
    assert not (tmp_path / "repo").exists()


@pytest.mark.slow
def test_a_folder_that_was_trained_further_is_another_model(export, source, tmp_path):
    """The change is far below what int8 allows, and neither the name nor a config shows it."""
    later = shutil.copytree(source("mean"), tmp_path / "mean")
    model = tf.BertModel.from_pretrained(later)
    model.embeddings.word_embeddings.weight.data += torch.randn(260, 32) / 500
    model.save_pretrained(later)
    export_json("transformers", "--model", later, "--fp16", "--provider=cpu", "-o", tmp_path / "b")
    result = cli("package", export("mean"), tmp_path / "b", "-o", tmp_path / "repo")
    assert_refused(result, "weights changed between them")


@pytest.mark.parametrize(
    ("files", "fields", "phrase"),
    [
        ({}, {"optimize_for": "cuda"}, "it is built for cuda"),
        ({}, {"scheme": "bf16"}, "has no file name"),
        ({}, {"task": "depth-estimation"}, "depth-estimation, which cannot be packaged"),
        ({}, {"outputs": [], "source_outputs": ["x"]}, "reads the output 'last_hidden_state'"),
        ({}, {"outputs": [Port("last_hidden_state", "float32", [])]}, "'sentence_embedding'"),
        ({"config.json": {"model_type": "t5"}}, {}, "needs more than one graph"),
        ({"config.json": {"model_type": "x"}}, {"task": "fill-mask"}, "no fill-mask model of the"),
        ({"sentence_bert_config.json": {"processing_kwargs": {"a": 1}}}, {}, "processing_kwargs"),
    ],
)
def test_a_model_that_transformers_js_lacks_is_refused(export, tmp_path, files, fields, phrase):
    folder = edited(export("mean"), tmp_path / "export", files, **fields)
    assert_refused(cli("package", folder, "-o", tmp_path / "repo"), phrase)


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ("[batch, n] input_ids", "[1, n] input_ids", "shape of 'input_ids' is fixed"),
        ("[batch, n] input_ids", "[batch, 128] input_ids", "shape of 'input_ids' is fixed"),
        ("input_ids", "bbox", "no value for the input 'bbox'"),
        ("float[", "float16[", "'y' is float16"),
        ("float[", "double[", "no float64"),
        ("Cast", "com.microsoft.NhwcConv", "no CPU kernel for com.microsoft.NhwcConv"),
        ('"": 20', '"": 27', "opsets up to 26"),
        ("ir_version: 10", "ir_version: 14", "IR versions up to 13"),
    ],
)
def test_a_graph_that_transformers_js_cannot_run_is_refused(export, old, new, phrase):
    text = '<ir_version: 10, opset_import: ["": 20]> g (int64[batch, n] input_ids) => (float[batch, n] y) { y = Cast<to = 1>(input_ids) }'
    (opened,) = open_exports([export("mean")])
    transformers_js.require_graphs(opened, {"model.onnx": ir.from_onnx_text(text)})
    model = ir.from_onnx_text(text.replace(old, new))
    with pytest.raises(export_model.InputError, match=phrase):
        transformers_js.require_graphs(opened, {"model.onnx": model})


@pytest.mark.parametrize(
    ("name", "changes", "phrase"),
    [
        ("config_sentence_transformers.json", {"truncate_dim": 8}, "truncate_dim"),
        ("1_Pooling/config.json", {"pooling_mode": ["mean", "cls"]}, "another order"),
        ("1_Pooling/config.json", {"use_residual": True}, "use_residual"),
        (
            "1_Pooling/config.json",
            {"module_input_name": "token_embeddings"},
            "only to the sentence",
        ),
    ],
)
def test_a_setting_that_version_5_would_lose_is_kept_and_named(
    export, tmp_path, name, changes, phrase
):
    (opened,) = open_exports([edited(export("mean"), tmp_path / "export", {name: changes})])
    assert phrase in sentence_transformers.why_unsupported(opened)
    assert sentence_transformers.version_5_configs(opened) == {}


def test_a_client_that_cannot_run_it_is_named_and_gets_no_code(export, tmp_path):
    changes = {"config.json": {"hidden_size": 32}}
    folder = edited(export("llama", *CPU), tmp_path / "export", changes)
    result = cli("package", folder, "-o", tmp_path / "repo")
    card = (tmp_path / "repo" / "README.md").read_text()
    assert "a head's size" in result.stdout and "a head's size" in card and "```python" not in card
    assert "licence is unknown" in result.stdout and "Unknown" in card
    assert "needs a batch size of 1, or one new token" in card and "| batch_size |" in card
    export_json("package", folder, "--license", "mit", "-o", tmp_path / "repo")
    assert huggingface_hub.RepoCard.load(tmp_path / "repo" / "README.md").data["license"] == "mit"


@pytest.mark.parametrize(
    ("model_type", "phrase"), [("nanochat", "needs transformers 4"), ("olmo", "key-value heads")]
)
def test_a_model_type_that_optimum_cannot_run(export, tmp_path, model_type, phrase):
    changes = {"config.json": {"model_type": model_type}}
    (opened,) = open_exports([edited(export("llama", *CPU), tmp_path / "export", changes)])
    assert phrase in optimum.why_unsupported(opened)


def test_token_types_that_transformers_js_would_drop_are_refused(export, tmp_path):
    """A single text's are all zero, so only a task that takes pairs is affected."""
    generic = {"tokenizer_config.json": {"tokenizer_class": "TokenizersBackend"}}
    pairs = edited(export("reranker"), tmp_path / "pairs", generic)
    assert_refused(cli("package", pairs, "-o", tmp_path / "repo"), "zeros as token_type_ids")
    transformers_js.require_model(*open_exports([edited(export("mean"), tmp_path / "a", generic)]))


def test_text_from_a_checkpoint_stays_text_in_the_card(export, tmp_path):
    text = (
        'a"\n---\nb: [x](y) <img src=x> *b* `c` | _d_ &amp; \\ \u2028 \U0001f600 http://e.invalid'
    )
    source = export_model.read_report(export("mean")).source
    source = dataclasses.replace(source, name=text, revision="abc", license={"license": text})
    export_model.package([edited(export("mean"), tmp_path / "a", source=source)], tmp_path / "repo")
    card = huggingface_hub.RepoCard((tmp_path / "repo" / "README.md").read_text("utf-8"))
    shown = text.replace("\n", "\\n").replace("\u2028", "\\u2028")
    assert card.data["license"] == card.data["base_model"] == shown
    tokens = MarkdownIt().enable("table").parse(card.text)
    cells = [token.children for token in tokens if token.children and "img" in token.content]
    assert [[(x.type, x.content.removesuffix(" in ONNX")) for x in cell] for cell in cells] == [
        [("text", shown)]
    ] * 3


@pytest.mark.slow
def test_a_merged_decoder_has_the_clients_interface_and_keeps_its_domain(export, repository):
    folder = repository("bart") / "onnx"
    for name in ("encoder_model.onnx", "decoder_model_merged.onnx"):
        onnx.checker.check_model(folder / name, full_check=True)
    graph = ir.load(folder / "decoder_model_merged.onnx").graph
    cache = [f"0.{side}.{part}" for side in ("decoder", "encoder") for part in ("key", "value")]
    assert [value.name for value in graph.inputs] == [
        *("input_ids", "encoder_attention_mask", "encoder_hidden_states", "use_cache_branch"),
        *(f"past_key_values.{name}" for name in cache),
    ]
    assert [value.name for value in graph.outputs] == ["logits", *(f"present.{x}" for x in cache)]
    assert {value.shape[0].value for value in graph.inputs[4:]} == {"batch_size"}
    for packaged, own in [("encoder_model", "encoder/model"), ("decoder_model_merged", "model")]:
        paths = folder / f"{packaged}.onnx", export("bart", *TEXT) / f"{own}.onnx"
        kept, wanted = (re.findall(b'Requires: [^"]+', path.read_bytes()) for path in paths)
        assert kept == wanted != []
    one_token = np.ones((1, 1), np.int64)
    assert answer(folder / "encoder_model.onnx", one_token, one_token) == "Requires: sequence >= 2"


# The real clients. Each runs the model card's own lines.


def in_pytorch(source, task):
    return tf.pipeline(task, str(source), device="cpu")


def generated(source, cls, texts):
    tokenizer = tf.AutoTokenizer.from_pretrained(source)
    tokenizer.padding_side = "left" if cls is tf.AutoModelForCausalLM else "right"
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    return tokenizer, cls.from_pretrained(source).generate(**inputs, max_new_tokens=20)


def how_to_lines(language, folder):
    page = (ROOT / "docs" / "how-to" / "hub.md").read_text("utf-8")
    (code,) = re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)
    return code.replace("USER/REPOSITORY", str(folder))


def how_to_embeddings(source):
    model = SentenceTransformer(str(source("mean")), device="cpu")
    return model.encode(["I loved it.", "Never again."], normalize_embeddings=True)


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    """At the model's size, since each library resizes in its own way."""
    path = tmp_path_factory.mktemp("photo") / "photo.png"
    Image.fromarray(np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype="u1")).save(path)
    return path


@pytest.mark.slow
@pytest.mark.node
class TestTransformersJs:
    def test_our_table_is_that_of_the_installed_release(self):
        tool = runpy.run_path(str(ROOT / "tools" / "transformers_js.py"))
        assert tool["table"]() == tool["TABLE"].read_text("utf-8")

    def test_a_sentence_model_has_its_own_prompt_pooling_and_dense_layer(self, source, repository):
        expected = SentenceTransformer(str(source("cls")), device="cpu").encode(TEXTS)
        assert_close(in_node(card_lines(repository("cls"), "js")), expected, 1e-4)

    def test_a_text_that_it_would_truncate_wrongly_is_refused(self, export, tmp_path):
        files = {"tokenizer_config.json": {"truncation_side": "left"}}
        made = export_model.package(
            edited(export("mean"), tmp_path / "a", files), tmp_path / "repo"
        )
        assert "drops the last tokens" in made.notes[0]
        with pytest.raises(AssertionError, match="A text is too long"):
            in_node(card_lines(made.folder, "js").replace(TEXTS[0], "a " * 200))

    def test_the_how_to_runs_the_int8_embedder(self, source, repository):
        found = in_node(how_to_lines("js", repository("mean")))
        assert 30 < snr(found, how_to_embeddings(source)) < 80

    def test_a_classifier(self, source, repository):
        found = in_node(card_lines(repository("classifier"), "js"))
        expected = in_pytorch(source("classifier"), "text-classification")(TEXTS)
        assert found == [pytest.approx(each, abs=1e-5) for each in expected]

    def test_a_reranker_gets_pairs_and_gives_its_score(self, source, repository):
        tokens = word_pieces()(["Ask: Was it good?"] * 2, TEXTS, padding=True, return_tensors="pt")
        model = tf.AutoModelForSequenceClassification.from_pretrained(source("reranker"))
        found = in_node(card_lines(repository("reranker"), "js"))
        assert_close(found, model(**tokens).logits.detach(), 1e-4)

    @pytest.mark.parametrize("task", HEADS)
    def test_the_other_text_heads(self, source, repository, task):
        call = f"await pipe.model(pipe.tokenizer({json.dumps(TEXTS)}, {{ padding: true }}))"
        answers, found = in_node(card_lines(repository(task), "js"), f"[result, {call}]")
        model = HEADS[task].from_pretrained(source(task))
        expected = model(**word_pieces()(TEXTS, padding=True, return_tensors="pt"))
        assert 0 < np.ravel(answers)[0]["score"] <= 1
        for name, tensor in expected.items():
            assert_close(found[name], tensor.detach(), 1e-4)

    def test_an_image_classifier(self, source, repository, photo):
        found = in_node(card_lines(repository("vit"), "js").replace("photo.png", str(photo)))
        expected = in_pytorch(source("vit"), "image-classification")(str(photo))
        assert found == [pytest.approx(each, abs=1e-5) for each in expected]

    def test_image_features(self, source, repository, photo):
        lines = card_lines(repository("vit", *IMAGE_FEATURES), "js")
        expected = in_pytorch(source("vit"), IMAGE_FEATURES[1])(str(photo))
        assert_close(in_node(lines.replace("photo.png", str(photo))), expected, 1e-4)

    def test_zero_shot_classification(self, source, export, tmp_path):
        """The labels of an entailment model's head are all that sets it apart."""
        task, labels = "zero-shot-classification", {"contradiction": 0, "entailment": 1}
        files = {"config.json": {"label2id": labels}}
        folder = edited(export("classifier"), tmp_path / "export", files, task=task)
        found = in_node(card_lines(export_model.package(folder, tmp_path / "repo").folder, "js"))
        pipe = in_pytorch(source("classifier"), task)
        pipe.model.config.label2id = labels
        expected = pipe(TEXTS[0], ["film", "food"])
        assert found["labels"] == expected["labels"]
        assert_close(found["scores"], expected["scores"], 1e-4)

    def test_a_fused_decoder_takes_chats_padded_batches_and_int4(self, source, export, repository):
        more = f"""
        const batch = await pipe({json.dumps(TEXTS)}, {{ max_new_tokens: 20 }});
        const int4 = await pipeline("text-generation", "{repository("llama")}", {{ dtype: "q4" }});
        const {{ logits }} = await int4.model(int4.tokenizer("{PROMPT}"));
        """
        lines = card_lines(repository("llama"), "js") + more
        chat, batch, logits = in_node(lines, "[result, batch, logits]")
        pipe, message = in_pytorch(source("llama"), "text-generation"), {"role": "user"}
        assert chat == pipe([message | {"content": PROMPT}], max_new_tokens=20, do_sample=False)
        tokenizer, ids = generated(source("llama"), tf.AutoModelForCausalLM, TEXTS)
        texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
        assert [each["generated_text"] for (each,) in batch] == texts
        expected = pipe.model(**tokenizer(PROMPT, return_tensors="pt")).logits.detach()
        assert 10 < snr(logits, expected) < 80
        ours = export_model.load_pipeline(export("llama", "--int4", *CPU)).model
        assert snr(logits, ours(**tokenizer(PROMPT, return_tensors="pt")).logits) > 30

    @pytest.mark.parametrize(
        ("name", "options"),
        [
            ("qwen3_5", CPU),
            *(
                pytest.param(*export, marks=pytest.mark.exhaustive)
                for export in (("lfm2", ()), ("granite", ()), ("falcon_h1", CPU))
            ),
        ],
    )
    def test_a_hybrid_takes_a_padded_batch(self, source, repository, name, options):
        folder = repository(name, *options)
        tokens = f"...pipe.tokenizer({json.dumps(TEXTS)}, {{ padding: true }})"
        batch = f"await pipe.model.generate({{ {tokens}, max_new_tokens: 20 }})"
        expected = generated(source(name), tf.AutoModelForCausalLM, TEXTS)[1]
        assert in_node(card_lines(folder, "js"), batch) == expected.tolist()
        assert "optimum.onnxruntime" not in (folder / "README.md").read_text()

    @pytest.mark.parametrize("options", [TEXT, (*TEXT, "--fp16", "--optimize-for", "webgpu")])
    def test_an_encoder_decoder(self, source, repository, options):
        tokens = f"...pipe.tokenizer({json.dumps(TEXTS)}, {{ padding: true }})"
        batch = f"await pipe.model.generate({{ {tokens}, max_new_tokens: 20 }})"
        one, batch = in_node(card_lines(repository("bart", *options), "js"), f"[result, {batch}]")
        tokenizer, ids = generated(source("bart"), tf.AutoModelForSeq2SeqLM, [PROMPT])
        assert one == [{"generated_text": tokenizer.decode(ids[0], skip_special_tokens=True)}]
        assert batch == generated(source("bart"), tf.AutoModelForSeq2SeqLM, TEXTS)[1].tolist()


PAGE = """<!doctype html>
<script type="importmap">{"imports": {"@huggingface/transformers": "/lib/@huggingface/transformers/dist/transformers.min.js"}}</script>
<script>
const answer = (found) => fetch("/", {method: "POST", body: JSON.stringify(found)});
onerror = (message) => answer({error: message});
</script>
<script type="module">
import { env } from "@huggingface/transformers";
// This server stands in for the hub, and for the site that has onnxruntime's WebAssembly.
env.remoteHost = `${location.origin}/`;
const wasm = `${location.origin}/lib/onnxruntime-web/dist/ort-wasm-simd-threaded.asyncify`;
env.backends.onnx.wasm.wasmPaths = {mjs: `${wasm}.mjs`, wasm: `${wasm}.wasm`};
%s
const exact = await pipeline("feature-extraction", "USER/REPOSITORY");
const options = { pooling: "mean", normalize: true };
answer({int8: result.tolist(), default: (await exact(["I loved it.", "Never again."], options)).tolist()});
</script>"""


@pytest.mark.slow
@pytest.mark.node
@pytest.mark.browser
@pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on the PATH")
def test_the_how_to_runs_in_chromium(source, repository, tmp_path):
    site = tmp_path / "site"
    shutil.copytree(repository("mean"), site / "USER" / "REPOSITORY" / "resolve" / "main")
    (site / "lib").symlink_to(hub_clients.TRANSFORMERS_JS / "node_modules")
    (site / "index.html").write_text(PAGE % how_to_lines("js", "USER/REPOSITORY"))
    found = answer_of(site, tmp_path / "profile")
    assert "error" not in found, found
    assert_close(found["default"], how_to_embeddings(source), 1e-4)
    assert 30 < snr(found["int8"], how_to_embeddings(source)) < 80


@pytest.fixture(scope="module")
def results(repository, photo):
    names = ["mean", "cls", "classifier", "reranker", "vit", "llama", "bart", *HEADS]
    programs = {name: card_lines(repository(name), "python") for name in names}
    programs["vit"] = (
        f"from PIL import Image\nimage = Image.open({str(photo)!r})\n{programs['vit']}"
    )
    fp16 = repository("bart", *TEXT, "--fp16", "--optimize-for", "webgpu")
    programs["bart fp16"] = card_lines(fp16, "python")
    programs["types"] = "import transformers\nresult = sorted(transformers.CONFIG_MAPPING)"
    return in_optimum(programs | {"how-to": how_to_lines("python", repository("mean"))})


@pytest.mark.slow
@pytest.mark.optimum
class TestOptimum:
    @pytest.mark.parametrize("name", ["mean", "cls"])
    def test_sentence_transformers_gives_the_originals_embeddings(self, source, results, name):
        expected = SentenceTransformer(str(source(name)), device="cpu").encode(TEXTS)
        assert_close(results[name], expected, 1e-4)

    def test_the_how_to_runs_the_int8_embedder(self, source, results):
        found = results["how-to"] / np.linalg.norm(results["how-to"], axis=1, keepdims=True)
        assert 30 < snr(found, how_to_embeddings(source)) < 80

    def test_our_model_types_are_those_of_the_installed_release(self, results):
        """optimum registers one more type, of its own."""
        assert {"onnx_model", *optimum.MODEL_TYPES.read_text().split()} == set(results["types"])

    @pytest.mark.parametrize("name", ["classifier", "reranker", *HEADS])
    def test_a_text_head(self, source, results, name):
        model = HEADS.get(name, tf.BertForSequenceClassification).from_pretrained(source(name))
        pair = ["Where did she live?", "Ada Lovelace lived in London."]
        texts = {"classifier": TEXTS[:1], "token-classification": pair[1:]}.get(name, pair)
        texts = ["Ask: Was it good?", TEXTS[0]] if name == "reranker" else texts
        texts = ["The sky is [MASK]."] if name == "fill-mask" else texts
        tokens = word_pieces()(*texts, return_tensors="pt")
        for output, tensor in model(**tokens).items():
            assert_close(results[name][output], tensor.detach(), 1e-4)

    def test_an_image_classifier(self, source, results, photo):
        pipe = in_pytorch(source("vit"), "image-classification")
        expected = pipe.model(**pipe.preprocess(str(photo))).logits.detach()
        assert_close(results["vit"]["logits"], expected, 1e-4)

    def test_a_chat(self, source, results):
        tokenizer, chat = (
            tf.AutoTokenizer.from_pretrained(source("llama")),
            [{"role": "user", "content": PROMPT}],
        )
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        ids = tf.AutoModelForCausalLM.from_pretrained(source("llama")).generate(
            **inputs, max_new_tokens=20
        )
        assert results["llama"] == tokenizer.batch_decode(ids)

    @pytest.mark.parametrize("name", ["bart", "bart fp16"])
    def test_an_encoder_decoder(self, source, results, name):
        tokenizer, ids = generated(source("bart"), tf.AutoModelForSeq2SeqLM, [PROMPT])
        assert results[name] == tokenizer.batch_decode(ids)
