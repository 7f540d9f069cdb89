PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip
READY := $(VENV)/.installed
PEERS := $(VENV)/.peers-installed
OPTIMUM := .venv-optimum
DRIVER := $(CURDIR)/build/vulkan
ARM := $(CURDIR)/build/arm
WEB := build/onnxruntime-web
WEB_VERSION := 1.31.1
VISION := $(CURDIR)/build/torchvision
JS := build/transformers-js
JS_VERSION := 4.3.2
# Once the software driver is set up, the WebGPU targets use it.
ON_DRIVER = $(if $(wildcard build/vulkan/.installed),LD_LIBRARY_PATH="$(DRIVER)/lib" \
	VK_DRIVER_FILES="$$(echo "$(DRIVER)"/share/vulkan/icd.d/lvp_icd.*.json)")
DIR ?= onnx/ddpm-cifar10-32-diffusers-unet-fp16
export DIR
# Tests and benchmarks import onnxruntime before export_model can set this.
export ORT_DISABLE_TELEMETRY ?= 1

.PHONY: help install install-gpu export demo validate-cpu validate-cuda validate-coreml \
	validate-webgpu webgpu-driver browser arm-emulator test test-all test-cuda test-coreml \
	test-webgpu test-arm test-torchvision lint format bench bench-optimum bench-fp16 bench-webgpu \
	bench-chart bench-gpu bench-export bench-accuracy bench-operators bench-files transformers-js optimum

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9 -]+:.*## / { printf "  %-16s %s\n", $$1, $$2 }' Makefile

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) install --quiet -c constraints.txt -e '.[dev]'
	touch $@

install: $(READY) ## Set up .venv with the tested versions

install-gpu: $(READY) ## Put onnxruntime-gpu in the place of onnxruntime
	$(PIP) uninstall --quiet --yes onnxruntime onnxruntime-gpu
	$(PIP) install --quiet "onnxruntime-gpu[cuda,cudnn]==$$(sed -n 's/^onnxruntime-gpu==//p' constraints.txt)"

build/vulkan/.installed:
	@command -v micromamba >/dev/null || { echo "This needs micromamba, to install Mesa."; exit 1; }
	micromamba create --quiet --yes --prefix "$(DRIVER)" --override-channels -c conda-forge \
		mesa-lavapipe=26.2 libvulkan-loader
	touch $@

webgpu-driver: build/vulkan/.installed ## Set up a software Vulkan driver, for WebGPU on Linux with no GPU

$(WEB)/.installed:
	mkdir -p $(WEB)
	cd $(WEB) && tar -xzf "$$(npm pack --silent onnxruntime-web@$(WEB_VERSION))" --strip-components=1
	touch $@

browser: $(WEB)/.installed ## Fetch onnxruntime-web, for the test that runs in Chromium

$(JS)/.installed-$(JS_VERSION):
	mkdir -p $(JS)
	npm install --silent --ignore-scripts --no-audit --no-fund --save-exact --prefix $(JS) \
		@huggingface/transformers@$(JS_VERSION)
	touch $@

transformers-js: $(JS)/.installed-$(JS_VERSION) ## Fetch transformers.js, for the tests of packaged models

build/arm/.installed: constraints.txt | $(READY)
	@command -v micromamba >/dev/null || { echo "This needs micromamba, to install QEMU."; exit 1; }
	rm -rf "$(ARM)"
	micromamba create --quiet --yes --prefix "$(ARM)/qemu" --override-channels -c conda-forge \
		qemu-execve-aarch64=10.2
	micromamba create --quiet --yes --prefix "$(ARM)/python" --override-channels -c conda-forge \
		--platform linux-aarch64 --no-pyc python=3.11 libstdcxx
	$(PIP) install --quiet -c constraints.txt --target "$(ARM)/packages" --no-deps \
		--platform manylinux_2_28_aarch64 --python-version 3.11 onnxruntime numpy
	touch $@

arm-emulator: build/arm/.installed ## Set up QEMU and onnxruntime for ARM, on x86-64 Linux

export: $(READY) ## Run the main job: the default UNet in fp16
	$(BIN)/export-model --fp16 diffusers-unet

demo: $(READY) ## Export the default pipeline, and draw pictures with it
	$(BIN)/export-model --fp16 diffusers-pipeline -o onnx/demo
	$(BIN)/export-model generate onnx/demo --steps 100 --count 4 --seed 0 --grid -o onnx/demo.png

validate-cpu: $(READY) ## Check the export in DIR on the CPU
	$(BIN)/export-model validate "$$DIR" --provider cpu

validate-cuda: $(READY) ## Check it on CUDA (after install-gpu)
	$(BIN)/export-model validate "$$DIR" --provider cuda

validate-coreml: $(READY) ## Check it on CoreML
	$(BIN)/export-model validate "$$DIR" --provider coreml

validate-webgpu: $(READY) ## Check it on WebGPU
	$(ON_DRIVER) $(BIN)/export-model validate "$$DIR" --provider webgpu

test: $(READY) ## Run the quick tests, which download nothing
	$(ON_DRIVER) OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-all: $(READY) ## Run the slow tests and those on pretrained models too
	$(MAKE) test ARGS="-m '' $(ARGS)"

test-cuda: $(READY) ## Run only the tests that need an NVIDIA GPU
	$(BIN)/pytest -m cuda

test-coreml: $(READY) ## Run only the tests that need a Mac
	$(BIN)/pytest -m coreml

test-webgpu: $(READY) ## Run only the tests that need a WebGPU adapter
	$(ON_DRIVER) $(BIN)/pytest -m webgpu --require webgpu

test-arm: $(READY) ## Run only the tests of ARM's kernels (after arm-emulator)
	$(BIN)/pytest -m arm --require arm

# PyPI's torchvision does not import beside the CPU build of torch 2.13. This one needs a newer
# C++ library than some systems have.
build/torchvision/.installed: constraints.txt
	@command -v micromamba >/dev/null || { echo "This needs micromamba, to install torchvision."; exit 1; }
	rm -rf "$(VISION)"
	micromamba create --quiet --yes --prefix "$(VISION)" --override-channels -c conda-forge \
		--no-deps 'torchvision=0.28.0=cpu_py311*' libstdcxx libgcc
	touch $@

test-torchvision: $(READY) build/torchvision/.installed ## Run the tests of torchvision's detectors, on Python 3.11
	LD_LIBRARY_PATH="$(VISION)/lib" PYTHONPATH="$(VISION)/lib/python3.11/site-packages" \
		OMP_NUM_THREADS=1 $(BIN)/pytest -q -m '' \
		--require torchvision tests/exporters/patches/test_detectors.py $(ARGS)

lint: $(READY) ## Run ruff on all code, and mypy on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(READY) ## Format the code
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# llama.cpp is compiled for this processor, which takes minutes and a C++ compiler.
$(PEERS): $(READY)
	CMAKE_ARGS=-DLLAVA_BUILD=OFF $(PIP) install --quiet --no-binary llama-cpp-python \
		-c constraints.txt -e '.[bench]'
	touch $@

bench: $(PEERS) ## Measure speed and accuracy beside other tools (ARGS="ddpm vae" picks workloads)
	$(BIN)/python benchmarks/speed.py $(ARGS)

bench-chart: $(READY) ## Redraw docs/speed.svg from the results that bench saved
	$(BIN)/python benchmarks/chart.py $(ARGS)

$(OPTIMUM)/.installed: benchmarks/requirements-optimum.txt
	$(PYTHON) -m venv $(OPTIMUM)
	$(OPTIMUM)/bin/pip install --quiet --no-compile -r benchmarks/requirements-optimum.txt
	touch $@

optimum: $(OPTIMUM)/.installed ## Set up optimum-onnx's environment, for the tests of packaged models

bench-optimum: $(PEERS) $(OPTIMUM)/.installed ## Time and optimize optimum-onnx's sd15
	$(BIN)/python benchmarks/speed.py sd15 --peers stock --ours fp32 --optimum $(OPTIMUM)/bin/python
	$(BIN)/python benchmarks/export_cost.py optimize --optimum $(OPTIMUM)/bin/python

bench-fp16: $(READY) ## Compare fp16 accuracy with onnxruntime's converter
	$(BIN)/python benchmarks/fp16.py $(ARGS)

bench-webgpu: $(READY) ## Compare the emulation of WebGPU with a real run
	$(ON_DRIVER) $(BIN)/python benchmarks/webgpu.py $(ARGS)

bench-gpu: $(READY) ## Time our WebGPU exports on a real GPU, beside other tools'
	$(BIN)/python benchmarks/gpu.py $(ARGS)

bench-operators: $(READY) ## Put PyTorch's operator samples through us and through stock
	$(BIN)/python benchmarks/operators.py $(ARGS)

bench-files: $(PEERS) ## Optimize published ONNX files, beside other tools (ARGS="magika piper" picks models)
	$(BIN)/python benchmarks/onnx_files.py $(ARGS)

bench-accuracy: $(READY) ## Compare the decoder in DIR with PyTorch, on people's text and on questions
	$(BIN)/python benchmarks/text_accuracy.py "$$DIR" $(ARGS)

bench-export: $(READY) ## Measure exports' time, memory and disk (ARGS="vit resume" picks parts)
	$(BIN)/python benchmarks/export_cost.py $(ARGS)
