"""Run the examples in the manual.

A page's `sh` and `python` blocks run in order, in one empty folder. A block is left out if the line
before it is `<!-- not run: REASON -->`. One that starts with `# NAME.py` is saved under that name.
"""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import quantized_checkpoints
import runtime_only
import tiny
import tiny_transformers
import tiny_vision_language
import torch
import transformers
from helpers import assert_close, cli, op_counts, parse, snr
from manual import BLOCK, DOCS, GUIDES, page_id, read
from PIL import Image
from safetensors.torch import save_file

import export_model
from export_model.cli.terminal import _printable

SPEECH = DOCS / "how-to" / "speech.md"
"""It needs real weights, so tests/models/test_pretrained.py runs it."""
DETECTORS = DOCS / "how-to" / "detectors.md"
"""It needs torchvision's weights. tests/exporters/patches/test_detectors.py has seeded ones."""
SENTENCES = ["I loved it.", "Never again.", "The plot was slow, but the acting was good."]


def save_one_block_unet(path):
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    tiny.saved(tiny.plain_unet(**blocks, block_out_channels=(16,), mid_block_type=None), path)


def save_sentence_model(path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    for part in (tiny_transformers.bert(), tiny_transformers.tokenizer()):
        part.save_pretrained("encoder")
    model = SentenceTransformer(modules=[Transformer("encoder"), Pooling(32)], device="cpu")
    model.save(path, create_model_card=False)


def save_reranker(path):
    model = tiny_transformers.bert(transformers.BertForSequenceClassification, num_labels=1)
    for part in (model, tiny_transformers.tokenizer()):
        part.save_pretrained(path)


def save_lora(path):
    layer = "unet.mid_block.attentions.0.transformer_blocks.0.attn1.to_v"
    down, up = torch.randn(2, 64) / 5, torch.randn(64, 2) / 5
    save_file({f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}, path)


def save_adapter(path):
    import peft

    base = transformers.LlamaForCausalLM.from_pretrained(tiny_transformers.saved("llama", "base"))
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(base, config).save_pretrained(path)


def save_onnx_file(path):
    graph = "(float[batch, 16] input) => (float[batch, 64] y) { h = MatMul(input, w) y = Relu(h) }"
    ir.save(parse(graph, w=(16, 64)), path)


def save_reviews(path):
    rows = [f'"{text}",{index % 2}' for index, text in enumerate(SENTENCES)]
    Path(path).write_text("\n".join(["text,label", *rows]), "utf-8")


def save_sample(path):
    np.savez(path, input=torch.randn(3, 16).numpy())


# What the examples name, and how to make a tiny version of it. A hub id becomes a local folder of
# the same name, so the examples run unchanged and download nothing.
PLACEHOLDERS = {
    "google/ddpm-cifar10-32": lambda path: tiny.saved(tiny.plain_unet(), path),
    "./my-unet": save_one_block_unet,
    "./my-pipeline": lambda path: tiny.saved(tiny.pipeline("sd"), path),
    "./my-classifier": lambda path: tiny_transformers.saved("classifier", path),
    "HuggingFaceTB/SmolLM2-135M-Instruct": lambda path: tiny_transformers.saved("llama", path),
    "HuggingFaceTB/SmolVLM-256M-Instruct": lambda path: tiny_transformers.saved("idefics3", path),
    "photo.jpg": lambda path: tiny_vision_language.photograph(0).save(path),
    "google/flan-t5-small": lambda path: tiny_transformers.saved("bart", path),
    "sentence-transformers/all-MiniLM-L6-v2": save_sentence_model,
    "cross-encoder/ms-marco-MiniLM-L6-v2": save_reranker,
    "./my-adapter": save_adapter,
    "./my-model-awq": lambda path: quantized_checkpoints.saved("awq", Path(path)),
    "style.safetensors": save_lora,
    "theirs.onnx": save_onnx_file,
    "reviews.csv": save_reviews,
    "in.npz": save_sample,
    "sample.npz": save_sample,
    "sentences.txt": lambda path: Path(path).write_text("\n".join(SENTENCES), "utf-8"),
}


def run_command(line):
    program, *args = shlex.split(line, comments=True)
    assert program == "export-model", f"Mark this block as not run: {line}"
    if "--model" in args:
        assert args[args.index("--model") + 1] in PLACEHOLDERS, f"This would download: {line}"
    result = cli(*args)
    assert result.exit_code == 0, f"{line}\n{result.output}"
    return result.stdout


def run_examples(page):
    """Return the variables that the page's Python blocks set, and what its commands printed."""
    blocks = [(kind, code) for not_run, kind, code in BLOCK.findall(read(page)) if not not_run]
    for name, save in PLACEHOLDERS.items():
        if any(name in code for kind, code in blocks if kind in ("sh", "python")):
            save(name)
    variables, printed = {"__name__": "example"}, []
    for kind, code in blocks:
        if kind == "sh":
            printed += map(run_command, code.splitlines())
        elif kind == "python" and (file := re.match(r"# (\w+\.py)\n", code)):
            Path(file[1]).write_text(code, "utf-8")
        elif kind == "python":
            exec(compile(code, page_id(page), "exec"), variables)
    return variables, printed


def check_readme(variables, printed):
    """The summary in the README has the wording of a real one."""

    def words(text):
        return set(re.findall(r"[A-Za-z]{3,}", text))

    (shown,) = (code for _, kind, code in BLOCK.findall(read(GUIDES[0])) if kind == "text")
    assert words(shown.partition("\n")[2]) <= words(printed[0])
    assert export_model.read_report("onnx/ddpm-cifar10-32-diffusers-unet-fp16").passed


def check_tutorial(variables, printed):
    sample, timestep = variables["sample"], variables["timestep"]
    expected = tiny.plain_unet()(torch.from_numpy(sample), 500).sample.detach()
    assert snr(variables["noise"], expected) > 30
    assert snr(variables["same_noise"], expected) > 30
    with pytest.raises(export_model.InputError, match="height"):
        variables["model"](sample=sample[:, :, :31], timestep=timestep)


def check_own_module(variables, printed):
    x = variables["x"]
    assert snr(variables["y"], variables["module"](x).detach()) > 30
    assert_close(export_model.load("onnx/cube")(x=x.numpy())["output"], x**3)
    with np.load("out.npz") as outputs:
        assert outputs["output"].shape == (3, 8)


def check_quantized_module(variables, printed):
    assert variables["report"].passed
    assert op_counts(Path("onnx/qat"))["DequantizeLinear"] == 5


def check_diffusion(variables, printed):
    with Image.open("fox.png") as fox:
        assert fox.size == variables["image"].size == variables["edited"].size == (32, 32)
    assert [lora.scale for lora in export_model.read_report("onnx/sd").source.loras] == [0.8]
    assert [port.name for port in export_model.load("onnx/vae").inputs] == ["latent_sample"]


def check_embeddings(variables, printed):
    from sentence_transformers import SentenceTransformer

    source = SentenceTransformer("./sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    assert_close(variables["embeddings"], source.encode(SENTENCES[:2]), 1e-4)
    assert variables["labels"][0]["label"] in tiny_transformers.LABELS


def check_own_data(variables, printed):
    validation = variables["report"].validation
    assert sorted(item.text for item in validation.items) == sorted(SENTENCES)
    classify = transformers.pipeline("text-classification", "./my-classifier")
    predicted = [tiny_transformers.LABELS[result["label"]] for result in classify(SENTENCES)]
    assert variables["accuracy"].source == np.mean(np.equal(predicted, [0, 1, 0]))
    assert "reviews.csv, line 2" in printed[-1] and "3 of 3 items passed" in printed[-1]


def check_language_models(variables, printed):
    prompt = "Why is the sky blue?"
    for text in (variables["answer"], variables["text"]):
        assert text.startswith(prompt)
        assert len(text) > len(prompt)
    assert {"MatMulNBits", "GroupQueryAttention"} <= op_counts(Path("onnx/chat")).keys()
    assert Path("onnx/t5/encoder/model.onnx").exists()


def check_checkpoints(variables, printed):
    import peft

    ids, tuned = torch.arange(5, 12)[None], peft.AutoPeftModel.from_pretrained("my-adapter")
    logits = export_model.load_pipeline("onnx/tuned").model(ids).logits
    assert_close(logits.numpy(), tuned(input_ids=ids).logits.detach().numpy(), 1e-4)
    assert export_model.read_report("onnx/awq").precision.kept_matrices == 7


def check_vision_language(variables, printed):
    assert len(variables["answer"]) > 10 and printed[-1] == f"{_printable(variables['answer'])}\n"
    report = export_model.read_report("onnx/vlm")
    assert report.task == "image-text-to-text" and set(report.components) == {"embedding", "vision"}
    assert "replies about images" in read(Path("onnx/vlm/report.json"))


def check_runtime(variables, printed):
    """Run the lines after the exports again, in an environment that has only the runtime."""
    from sentence_transformers import CrossEncoder, SentenceTransformer

    page = read(DOCS / "how-to" / "runtime.md").partition("## Install the runtime")[2]
    blocks = [(kind, code) for not_run, kind, code in BLOCK.findall(page) if not not_run]
    environment = runtime_only.Environment(Path("venv").absolute())
    script = "".join(code for kind, code in blocks if kind == "python")
    saving = "import numpy; numpy.savez('results.npz', embeddings=embeddings, scores=scores)"
    environment.python(script + saving)
    lines = [line for kind, code in blocks if kind == "sh" for line in code.splitlines()]
    results = environment.commands(*(shlex.split(line)[1:] for line in lines))
    assert [result.exit_code for result in results] == [0] * len(lines), results
    texts, pairs = variables["texts"], variables["pairs"]
    with np.load("results.npz") as actual:
        source = SentenceTransformer("./sentence-transformers/all-MiniLM-L6-v2", device="cpu")
        assert_close(actual["embeddings"], source.encode(texts), 1e-4)
        reranker = CrossEncoder("./cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
        assert_close(actual["scores"], reranker.predict(pairs), 1e-4)
    (index,) = (index for index, line in enumerate(lines) if " generate " in line)
    chat = transformers.pipeline("text-generation", "./HuggingFaceTB/SmolLM2-135M-Instruct")
    question = [{"role": "user", "content": "Why is the sky blue?"}]
    answer = chat(question, max_new_tokens=50, do_sample=False)[0]["generated_text"][-1]["content"]
    assert results[index].stdout == printed[index - len(lines)]
    assert len(answer) > 10 and results[index].stdout == f"{_printable(answer)}\n"


def check_onnx_file(variables, printed):
    assert variables["report"].optimize_for == "cpu"
    assert export_model.read_report("onnx/optimized").fp16
    assert onnx.load("onnx/single/model.onnx").opset_import[0].version == 17
    assert not Path("onnx/single/model.onnx.data").exists()


def check_other_hardware(variables, printed):
    assert "NhwcConv" in op_counts(Path("onnx/cuda"))
    assert export_model.read_report("onnx/coreml").inputs[0].shape == [2, 3, 8, 8]
    assert export_model.read_report("unet").optimize_for == "webgpu"
    checks = export_model.read_report("onnx/arm").validation.checks
    assert "arm" in {check.kernels_of for check in checks}


def check_hub(variables, printed):
    """tests/hub runs the page's lines for the clients."""
    graphs = {path.name for path in Path("minilm-onnx/onnx").glob("*.onnx")}
    assert graphs == {"model.onnx", "model_quantized.onnx"}
    assert printed[-1].count("Passed") == 2


CHECKS = {
    "README": check_readme,
    "tutorial": check_tutorial,
    "own-module": check_own_module,
    "quantized-module": check_quantized_module,
    "diffusion": check_diffusion,
    "embeddings": check_embeddings,
    "own-data": check_own_data,
    "language-models": check_language_models,
    "checkpoints": check_checkpoints,
    "vision-language": check_vision_language,
    "runtime": check_runtime,
    "hub": check_hub,
    "onnx-file": check_onnx_file,
    "other-hardware": check_other_hardware,
}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] if page.parent.name == "how-to" else [])
        for page in GUIDES
        if page not in (SPEECH, DETECTORS)
    ],
    ids=page_id,
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CHECKS[page.stem](*run_examples(page))
