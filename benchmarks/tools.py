"""Sets `normonnx optimize` beside other optimizers: what each leaves undone, and what it costs.

Usage: python -m benchmarks.tools FOLDER [NAME]...

models/build.py and models/compared.py fill the folder.
"""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import tempfile
from collections.abc import Container
from pathlib import Path

import onnx

import normonnx
from benchmarks.process import cost_of

_ONNXSCRIPT = """import sys, onnx_ir, onnxscript.optimizer
onnx_ir.save(onnxscript.optimizer.optimize(onnx_ir.load(sys.argv[1])), sys.argv[2])"""
# The highest level whose output does not depend on the machine.
_ORT = """import sys, onnxruntime as ort
options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
options.optimized_model_filepath = sys.argv[2]
ort.InferenceSession(sys.argv[1], options)"""
#: Python's arguments for each tool at its defaults, with IN and OUT for the files.
TOOLS = {
    "normonnx": ["-m", "normonnx", "optimize", "IN", "-o", "OUT", "--target", "kernels"],
    "onnxsim": ["-m", "onnxsim", "IN", "OUT"],
    "onnxslim": ["-m", "onnxslim", "IN", "OUT"],
    "onnxscript": ["-c", _ONNXSCRIPT, "IN", "OUT"],
    "ORT": ["-c", _ORT, "IN", "OUT"],
}
_REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceSumSquare", "GlobalAveragePool")
#: What may stand between a norm's reduction and its root: a share, an ε, casts and quantizers.
_BEFORE_ROOT = ("Add", "Mul", "Div", "Cast", "Reshape", "QuantizeLinear", "DequantizeLinear")
_ORT_NORM = re.compile(r"(Skip|Simplified|Embed).*LayerNormalization|(Skip)?GroupNorm")


def undone(path: Path) -> str:
    """The norms that are neither folded nor one op, then those in ops that only ORT knows.

    normonnx has no part in these counts.
    """
    model = onnx.load(path, load_external_data=False)
    nodes = model.graph.node
    opset = max(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    producers = {name: node for node in nodes for name in node.output}

    def follows(node: onnx.NodeProto, ops: Container[str], steps: int) -> bool:
        before = [producers[name] for name in node.input if name in producers]
        return any(each.op_type in ops for each in before) or any(
            follows(each, ops, steps - 1)
            for each in before
            if steps and each.op_type in _BEFORE_ROOT
        )

    def is_undone(node: onnx.NodeProto) -> bool:
        if node.op_type == "Sqrt":
            return follows(node, _REDUCTIONS, 6)
        if node.op_type == "InstanceNormalization":
            return follows(node, ["Reshape"], 0)
        if node.op_type == "BatchNormalization":
            is_training = any(each.name == "training_mode" and each.i for each in node.attribute)
            is_measured = is_training or follows(node, _REDUCTIONS, 1)
            return is_measured or follows(node, ["Conv", "ConvTranspose"], 1)
        return node.op_type == "ReduceL2"

    def is_orts_own(node: onnx.NodeProto) -> bool:
        is_early = node.op_type == "LayerNormalization" and opset < 17
        return node.domain != "normonnx" and (is_early or bool(_ORT_NORM.fullmatch(node.op_type)))

    left, orts_own = sum(map(is_undone, nodes)), sum(map(is_orts_own, nodes))
    return f"{left} + {orts_own}" if orts_own else str(left)


def listed(path: Path) -> int:
    entries = normonnx.inspect(path, check=False).entries
    return sum(entry.kind not in ("affine", "branches", "hard-swish") for entry in entries)


def compare(path: Path, modules: int | None, repeats: int) -> tuple[list[str], list[str]]:
    counts = [
        path.stem,
        "" if modules is None else str(modules),
        str(listed(path)),
        undone(path),
    ]
    costs = [path.stem, f"{path.stat().st_size / 1e6:.0f}"]
    for arguments in TOOLS.values():
        with tempfile.TemporaryDirectory() as folder:
            files = {"IN": path, "OUT": Path(folder, "out.onnx")}
            try:
                cost = str(cost_of([files.get(each, each) for each in arguments], repeats))
                count = undone(files["OUT"])
            except subprocess.CalledProcessError:
                count = cost = "fails"
        counts.append(count)
        costs.append(cost)
    return counts, costs


def print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(columns: list[str]) -> None:
    print_row(["model", *columns])
    print_row(["---", *["--:"] * len(columns)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--repeats", type=int, default=2)
    given = parser.parse_args()
    modules = json.loads((given.folder / "norms.json").read_text())
    paths = sorted(given.folder.glob("*.onnx")) + sorted(given.folder.glob("shipped/*.onnx"))
    paths = [path for path in paths if path.stem in (given.names or modules)]
    print_header(["in PyTorch", "listed", "before", *TOOLS])
    all_costs = []
    for path in paths:
        counts, costs = compare(path, modules.get(path.stem), given.repeats)
        print_row(counts)
        all_costs.append(costs)
    print()
    print_header(["MB", *TOOLS])
    for costs in all_costs:
        print_row(costs)


if __name__ == "__main__":
    main()
