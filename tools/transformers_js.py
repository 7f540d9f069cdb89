"""Rewrite export_model/hub/transformers_js_names.py from the installed transformers.js.

Run `make transformers-js` first, whenever the tested release changes.
"""

import json
import subprocess
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent
TABLE = ROOT / "export_model" / "hub" / "transformers_js_names.py"
SCRIPT = """
import * as library from "@huggingface/transformers";

const typesOf = (cls) => cls.MODEL_CLASS_MAPPINGS.flatMap((mapping) => [...mapping.keys()]);
const graphsOf = async (cls, model_type) => {
  const architecture = cls.MODEL_CLASS_MAPPINGS.find((x) => x.has(model_type)).get(model_type);
  const config = { model_type, architectures: [architecture], text_config: {}, decoder: {} };
  Object.assign(config, { phi_config: {}, language_config: {}, encoder_config: {} });
  const files = await library.ModelRegistry.get_model_files("none", { config, dtype: "fp32" });
  return files.filter((name) => name.endsWith(".onnx")).sort().join(" ");
};
const typesWith = async (cls, test) => {
  const types = [...new Set(typesOf(cls))].sort();
  const graphs = await Promise.all(types.map((type) => graphsOf(cls, type)));
  return types.filter((_, index) => test(graphs[index]));
};
const one = (graphs) => graphs === "onnx/model.onnx";
const two = (graphs) => graphs === "onnx/decoder_model_merged.onnx onnx/encoder_model.onnx";
const three = (graphs) => graphs === "onnx/decoder_model_merged.onnx onnx/embed_tokens.onnx onnx/vision_encoder.onnx";
const tasks = {
  "text-classification": [library.AutoModelForSequenceClassification, one],
  "zero-shot-classification": [library.AutoModelForSequenceClassification, one],
  "token-classification": [library.AutoModelForTokenClassification, one],
  "fill-mask": [library.AutoModelForMaskedLM, one],
  "question-answering": [library.AutoModelForQuestionAnswering, one],
  "image-classification": [library.AutoModelForImageClassification, one],
  "text-generation": [library.AutoModelForCausalLM, one],
  "text2text-generation": [library.AutoModelForSeq2SeqLM, two],
  "automatic-speech-recognition": [library.AutoModelForSpeechSeq2Seq, two],
  "image-text-to-text": [library.AutoModelForImageTextToText, three],
};
for (const [task, [cls, test]] of Object.entries(tasks)) tasks[task] = await typesWith(cls, test);
console.log(JSON.stringify({
  version: library.env.version,
  tasks,
  several: await typesWith(library.AutoModel, (graphs) => !one(graphs)),
  typed: Object.keys(library).filter((name) => /^(?!Auto).+Tokenizer$/.test(name) && /return_token_type_ids *= *true/.test(library[name])),
  processors: Object.keys(library).filter((name) => /^(?!Auto).+(ImageProcessor|FeatureExtractor)$/.test(name)),
}));
"""  # noqa: E501


def words(names: list[str], indent: str) -> str:
    lines = textwrap.wrap(" ".join(names), 100 - len(indent))
    return '"""\n' + "".join(f"{indent}{line}\n" for line in lines) + f'{indent[4:]}"""'


def table() -> str:
    command = ["node", "--input-type=module", "-e", SCRIPT]
    found = json.loads(subprocess.check_output(command, cwd=ROOT / "build" / "transformers-js"))
    tasks = "".join(f'    "{task}": {words(x, " " * 8)},\n' for task, x in found["tasks"].items())
    return f'''\
"""The model types and processors that transformers.js has. tools/transformers_js.py writes this."""

VERSION = "{found["version"]}"
MODEL_TYPES = {{
{tasks}}}
"""For each task, the types that it runs with the graphs that we package."""
SEVERAL_GRAPHS = {words(found["several"], " " * 4)}
"""The types for which its `AutoModel` needs more than one graph. It runs any other."""
TOKEN_TYPE_TOKENIZERS = {words(found["typed"], " " * 4)}
"""Those that return token_type_ids. For any other, it gives the model zeros."""
PROCESSORS = {words(found["processors"], " " * 4)}
'''


if __name__ == "__main__":
    TABLE.write_text(table(), "utf-8")
