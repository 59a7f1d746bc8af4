"""Adds what docs/comparison.md needs to a folder that build.py filled.

Usage: python models/compared.py FOLDER

FOLDER/shipped gets models as people ship them, after ONNX Runtime's own tools. FOLDER/norms.json
gets each model's number of norms, counted in the PyTorch model that it was exported from.
"""

from __future__ import annotations

import argparse
import json
import re
from pathlib import Path

import transformers
from networks import NETWORKS
from published import PUBLISHED, SHIPPED
from torch import nn

_NORM_MODULE = re.compile(r"(Batch|Group|Instance|Layer|RMS)Norm|GRN|WeightStandardized")


def norm_modules(name: str) -> int | None:
    """None for a model whose PyTorch source is not at hand."""
    if name == "minilm":
        config = transformers.AutoConfig.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
        network: nn.Module = transformers.AutoModel.from_config(config)
    elif name in NETWORKS:
        build, *_ = NETWORKS[name].args
        network = build()
    else:
        return None
    return sum(bool(_NORM_MODULE.search(type(each).__name__)) for each in network.modules())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    built = [name for name in PUBLISHED | NETWORKS if (folder / f"{name}.onnx").exists()]
    counts = {name: norm_modules(name) for name in built}
    (folder / "shipped").mkdir(exist_ok=True)
    for name, (source, write) in SHIPPED.items():
        path = folder / "shipped" / f"{name}.onnx"
        if source in counts:
            counts[name] = counts[source]
            if not path.exists():
                write(folder / f"{source}.onnx", path)
            print(path, flush=True)
    (folder / "norms.json").write_text(json.dumps(counts, indent=1))


if __name__ == "__main__":
    main()
