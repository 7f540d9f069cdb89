"""Speed and accuracy on the CPU: PyTorch eager, other tools' graphs, and ours, taking turns.

Graphs are kept in BENCHMARK_DIR, or else in build/benchmarks. Other tools' are built once, and
ours again when the code has changed.
"""

from __future__ import annotations

import argparse
import functools

import embeddings
import experts
import generation
import hybrid_decoders
import peers
import single_pass
from storage import Results, save_results
from workloads import WORKLOADS, machine

from export_model.execution.layer_timing import processor_name
from export_model.logs import quiet_libraries
from export_model.providers.processors import processor_named

_USUAL = ["ddpm", "bert", "bert-encoder", "vit", "resnet", "sd15", "vae", "e5", "smollm2"]
_LONG_CONTEXT = "long-context"


@functools.cache
def processor() -> str:
    """Name this processor, with the instructions that decide the speed of int8 and bf16."""
    kind = processor_named().name.upper()
    return f"{processor_name()}, {kind}, {'with' if peers.has_bf16() else 'no'} bf16"


def run(name: str, arguments: argparse.Namespace) -> Results | None:
    """Build a workload's graphs, and measure them unless told only to build."""
    if name == _LONG_CONTEXT:
        workload = WORKLOADS["smollm2"]
        build, measure = generation.our_graphs, generation.measure_long_context
    elif name == experts.WORKLOAD.name:
        workload, build, measure = experts.WORKLOAD, experts.graphs, experts.measure
    else:
        workload = WORKLOADS[name]
        modules = dict.fromkeys(hybrid_decoders.WORKLOADS, hybrid_decoders)
        module = (modules | {"e5": embeddings, "smollm2": generation}).get(name, single_pass)
        build, measure = module.graphs, module.measure
    graphs = build(workload, arguments)
    return None if arguments.build_only else measure(workload, graphs, arguments)


def parse(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", default=[*_USUAL, _LONG_CONTEXT], help="by default: %(default)s")
    add(
        "--peers",
        nargs="*",
        choices=[*single_pass.PEERS, *generation.PEERS, "stock"],
        help="stock always runs. The default is all, or none for a model above 2 GB, since every "
        "contender is in memory at once",
    )
    add("--ours", nargs="*", choices=single_pass.OURS, default=single_pass.USUAL)
    add(
        "--precisions",
        nargs="+",
        choices=generation.PRECISIONS,
        default=generation.PRECISIONS,
        help="the decoder's, for us and for the peers",
    )
    add("--rounds", type=int, default=5)
    add("--build-only", action="store_true", help="build the graphs, and time nothing")
    policy = parser.add_mutually_exclusive_group()
    for flag, value, meaning in (
        ("--reuse", "never", "keep our earlier exports, even if the code has changed"),
        ("--rebuild", "always", "export ours again, even if it has not"),
    ):
        policy.add_argument(flag, dest="rebuild", action="store_const", const=value, help=meaning)
    parser.set_defaults(rebuild="if changed")
    add(
        "--nncf-minutes",
        type=float,
        default=10,
        help="when to stop NNCF's accuracy control. It first ends the ranking that it has begun",
    )
    add(
        "--optimum",
        metavar="PYTHON",
        help="the interpreter of optimum-onnx's environment (sd15 only)",
    )
    add(
        "--ablate",
        nargs="*",
        choices=single_pass.ABLATED,
        default=[],
        help="also time ours without each pass",
    )
    add("--dynamic", action="store_true", help="also time ours with dynamic axes")
    add("--memory", action="store_true", help="also measure peak memory, in a process each")
    arguments = parser.parse_args(words)
    known = [*WORKLOADS, _LONG_CONTEXT, experts.WORKLOAD.name]
    for name in arguments.workloads:
        if name not in known:
            parser.error(f"there is no workload {name}. Choose from: {', '.join(known)}")
    return arguments


def main() -> None:
    arguments = parse()
    print(machine().replace(processor_name(), processor()), "\n")
    for name in arguments.workloads:
        with quiet_libraries(printing=False):
            results = run(name, arguments)
        if results is not None:
            save_results(processor(), name, results)


if __name__ == "__main__":
    main()
