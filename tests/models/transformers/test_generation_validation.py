"""Validation of models that generate text: its limits hold, and it catches wrong exports."""

import json
import shutil
from pydoc_data.topics import topics

import onnx_ir as ir
import pytest
import tiny_transformers
import torch
from helpers import assert_refused, cli
from text_generation import CPU, OPTIONS, PROMPTS, SLOW, TEXT, image, in_pytorch

import export_model
from export_model.inference.transformers import kv_cache
from export_model.models.transformers import companion_files
from export_model.passes.base import Pass
from export_model.workflow import revalidation


def test_validate_checks_both_graphs_and_the_weights_that_they_share(tiny_export, tmp_path):
    folder = shutil.copytree(tiny_export("bart", *TEXT)[1], tmp_path / "copy")
    found = export_model.validate(folder).validation.checks[0].comparisons
    assert {x.output.partition("/")[0] for x in found} == {"encoder", "decoder"}
    weights = folder / "encoder" / "model.onnx.data"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(export_model.ValidationError, match="checksums"):
        export_model.validate(folder)


@pytest.mark.parametrize(
    ("name", "scheme"), [pytest.param("gemma3", "--fp16", marks=SLOW), ("bart", "--int8")]
)
def test_a_lower_precision_is_validated_on_a_whole_text(tiny_export, name, scheme):
    _, _, report = tiny_export(name, scheme, *OPTIONS.get(name, ()))
    ran = [x for x in report["validation"]["checks"] if x["status"] == "passed"]
    texts = [x for check in ran for x in check["comparisons"] if x["output"] == "generated text"]
    assert len(texts) == len(ran) and all(0 < x["kl"] < 0.01 for x in texts)
    assert all(x["by_tokens"] == (scheme == "--int8") for x in texts)
    assert all(x["by_tokens"] or 30 < x["snr"] < 100 for x in texts)


@SLOW
@pytest.mark.parametrize("target", [(), CPU])
def test_an_int8_decoder_has_the_per_group_kernel_only_for_the_cpu(tiny_export, target):
    source, folder, report = tiny_export("llama", "--int8", *target)
    assert ("com.microsoft.MatMulNBits" in report["after"]["ops"]) == bool(target)
    ids = torch.tensor([tiny_transformers.tokenizer()(topics["execmodel"])["input_ids"][:64]])
    ours, theirs = (
        x(ids).logits[0].log_softmax(-1)
        for x in (export_model.load_pipeline(folder).model, in_pytorch(source))
    )
    assert torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True) < 0.01


def test_int4_holds_its_limits_on_a_text_that_it_never_saw(tiny_export):
    source, folder, report = tiny_export("llama", "--int4", *CPU)
    assert (report["max_kl"], report["min_agreement"]) == (0.1, 0.75)
    assert 0.1 < report["precision"]["int4_share"] < 1 and not report["after"]["uncounted"]
    text = " ".join(topics["execmodel"].split())
    ids = torch.tensor(tiny_transformers.tokenizer()(text)["input_ids"][:1024]).reshape(16, 64)
    ours, theirs = (
        x(ids).logits.log_softmax(-1).flatten(0, 1)
        for x in (export_model.load_pipeline(folder).model, in_pytorch(source))
    )
    assert torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True) < 0.1
    assert (ours.argmax(-1) == theirs.argmax(-1)).float().mean() > 0.75
    assert any("that the built-in samples lack" in note for note in report["notes"])
    compared = report["validation"]["checks"][0]["comparisons"]
    by_sample = {x["sample"]: x for x in compared if x["output"] == "logits"}
    assert all(by_sample[x]["tail_kl"] > 0 for x in ("French text", "Chinese text", "code"))
    assert by_sample["chat replies"]["compared"] == 12 * 9
    assert "KL on English 0.0" in (folder / "report.html").read_text("utf-8")
    assert "limit 0.1" in cli("validate", folder).stdout
    assert_refused(cli("validate", folder, "--max-kl", 1e-5), "KL divergence", status=1)
    assert_refused(cli("validate", folder, "--min-snr", 30), "under the threshold", status=1)


def test_limits_on_tokens_are_refused_where_they_mean_nothing(small_export, tmp_path):
    assert_refused(cli("validate", small_export, "--max-kl", 0.1), "generates text")
    optimize = "optimize", small_export, "-o", tmp_path / "out"
    assert_refused(cli(*optimize, "--int8", "--max-kl", 0.1), "generates text")
    assert_refused(cli(*optimize, "--max-kl", 0), "above 0")
    assert_refused(cli(*optimize, "--min-agreement", 90), "a fraction")
    assert_refused(cli(*optimize, "--int4", "--optimize-for", "coreml"), "4-bit")


def test_a_cache_that_is_fed_back_wrongly_fails_though_each_step_passes(tmp_path, monkeypatch):
    source, attach = tiny_transformers.saved("gemma3", tmp_path / "model"), kv_cache.attach

    def forgetful(cache, *args):
        attach(cache, *args)
        cache.layers[0].values = cache.layers[0].values.roll(1, 2)

    monkeypatch.setattr(kv_cache, "attach", forgetful)
    result = cli("transformers", "--model", source, "-o", tmp_path / "out")
    assert_refused(result, "generated text", status=1)


def test_a_tokenizer_that_is_saved_wrongly_fails(tmp_path, monkeypatch):
    source, files = (
        tiny_transformers.saved("gemma3", tmp_path / "m"),
        companion_files.tokenizer_files,
    )

    def garbled(*args):
        found = files(*args)
        saved = json.loads(found["tokenizer.json"])
        vocabulary = saved["model"]["vocab"]
        vocabulary["a"], vocabulary["e"] = vocabulary["e"], vocabulary["a"]
        return found | {"tokenizer.json": json.dumps(saved)}

    monkeypatch.setattr(companion_files, "tokenizer_files", garbled)
    result = cli("transformers", "--model", source, "-o", tmp_path / "out")
    assert_refused(result, "saved tokenizer", status=1)
    (report,) = tmp_path.glob("*/report.json")
    assert json.loads(report.read_text())["example"]["exported"] == ""


def test_validate_gives_a_decoder_every_token_of_a_long_text(tiny_export, tmp_path):
    source, folder, _ = tiny_export("qwen3")
    texts = [*PROMPTS, "longer than the context " * 10]
    (tmp_path / "a.txt").write_text("\n".join(texts))
    report = export_model.validate(folder, "cpu", samples=tmp_path / "a.txt", model=source)
    logits = [x for x in report.validation.checks[0].comparisons if x.output == "logits"]
    assert [x.compared for x in logits] == [*map(len, PROMPTS), 120, 119]


@pytest.mark.parametrize("name", ["bart", pytest.param("trocr", marks=SLOW)])
def test_validate_follows_the_text_that_the_source_generates(name, tiny_export, tmp_path):
    source, folder, _ = tiny_export(name, *OPTIONS[name])
    if name == "bart":
        (file := tmp_path / "a.txt").write_text(PROMPTS[1])
        inputs = tiny_transformers.tokenizer()(PROMPTS[1], return_tensors="pt")
    else:
        image(0).save(file := tmp_path / "a.png")
        inputs = tiny_transformers.image_processor()(image(0), return_tensors="pt")
    report = export_model.validate(folder, "cpu", samples=file, model=source)
    compared = {x.output: x.compared for x in report.validation.checks[0].comparisons}
    most = export_model.read_report(folder).axis_rules["sequence"]["limit"] // 2
    tokens = in_pytorch(source).generate(**inputs, max_new_tokens=most)
    assert compared["decoder/logits"] == tokens.shape[1] - 1
    assert "encoder/last_hidden_state" in compared


def test_validate_gives_the_decoder_the_encoders_outputs_of_the_same_check(
    tiny_export, tmp_path, monkeypatch
):
    class SpoilTheEncoder(Pass):
        name = "spoil-the-encoder"

        def run(self, model):
            if any(output.name == "logits" for output in model.graph.outputs):
                return False
            for value in model.graph.initializers.values():
                if value.dtype == ir.DataType.FLOAT and len(value.shape) == 2:
                    value.const_value = ir.tensor(-2 * value.const_value.numpy(), name=value.name)
            return True

    source, folder, _ = tiny_export("bart", *TEXT)
    (file := tmp_path / "a.txt").write_text(PROMPTS[1])
    monkeypatch.setattr(revalidation, "emulation_for", lambda *_: SpoilTheEncoder())
    with pytest.raises(export_model.ValidationError) as error:
        export_model.validate(folder, "cpu", samples=file, model=source)
    checks = error.value.report.validation.checks
    results = {
        (c.emulated, x.passed) for c in checks for x in c.comparisons if "logits" in x.output
    }
    assert results == {(False, True), (True, False)}
