"""Packaged repositories in the real clients. Each runs the model card's own lines."""

import json
import runpy
import shutil

import hub_clients
import numpy as np
import pytest
import transformers as tf
from chromium import CHROMIUM, answer_of
from helpers import assert_close, snr
from hub_clients import card_lines, in_node, in_optimum
from hub_sources import CPU, HEADS, TEXT, TEXTS, edited, word_pieces
from manual import BLOCK, DOCS, ROOT, read
from PIL import Image
from sentence_transformers import SentenceTransformer

import export_model
from export_model.hub import optimum

PROMPT = "Why is the sky blue?"
IMAGE_FEATURES = ("--task", "image-feature-extraction")


def in_pytorch(source, task):
    return tf.pipeline(task, str(source), device="cpu")


def generated(source, cls, texts):
    tokenizer = tf.AutoTokenizer.from_pretrained(source)
    tokenizer.padding_side = "left" if cls is tf.AutoModelForCausalLM else "right"
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    return tokenizer, cls.from_pretrained(source).generate(**inputs, max_new_tokens=20)


def how_to_lines(language, folder):
    blocks = BLOCK.findall(read(DOCS / "how-to" / "hub.md"))
    (code,) = [text for _, kind, text in blocks if kind == language]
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
