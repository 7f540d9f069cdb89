"""The real clients of a packaged repository: transformers.js under Node, and optimum's Python."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from manual import ROOT

TRANSFORMERS_JS = ROOT / "build" / "transformers-js"
OPTIMUM_PYTHON = Path(os.environ.get("OPTIMUM_PYTHON", ROOT / ".venv-optimum" / "bin" / "python"))
MARKERS = {"node": "transformers.js under Node.js", "optimum": "optimum's own environment"}
NODE_START = """\
import * as library from "@huggingface/transformers";
library.env.allowRemoteModels = false;
"""
NODE_END = """
console.log(JSON.stringify(result, (_, x) => typeof x === "bigint" ? Number(x) : x?.tolist?.() ?? x));
"""
PYTHON_RUNNER = """\
import json, sys
results = {}
for name, code in json.load(sys.stdin).items():
    exec(compile(code, name, "exec"), variables := {})
    results[name] = variables["result"]
print(json.dumps(results, default=lambda x: x.tolist()))
"""


def why_missing(marker):
    if marker == "node" and not (
        shutil.which("node") and (TRANSFORMERS_JS / "node_modules").is_dir()
    ):
        return "needs Node.js and transformers.js: run 'make transformers-js'"
    if marker == "optimum" and not OPTIMUM_PYTHON.exists():
        return "needs optimum's environment: run 'make optimum'"
    return None


def card_lines(repository, language):
    """The model card's lines, with the folder for the repository's id."""
    (code,) = re.findall(rf"```{language}\n(.*?)```", (repository / "README.md").read_text(), re.S)
    return code.replace("USER/REPOSITORY", str(repository))


def _last_line(command, text, **options):
    done = subprocess.run(command, input=text, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def in_node(code, result="result"):
    """Run a module, and return the value of an expression after it. It may use `library`."""
    script = f"{NODE_START}{code}\nconst found = {result};\n{{ const result = found;{NODE_END}}}"
    return _last_line(["node", "--input-type=module"], script, cwd=TRANSFORMERS_JS)


def in_optimum(programs):
    """Run programs in one process, which takes seconds to start. Returns each one's `result`."""
    command, offline = [OPTIMUM_PYTHON, "-I", "-c", PYTHON_RUNNER], {"HF_HUB_OFFLINE": "1"}
    return _last_line(command, json.dumps(programs), env=os.environ | offline)
