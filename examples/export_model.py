"""Saves a TorchScript model that gathers its own statistics, for examples/libtorch to run.

Run: .venv/bin/python examples/export_model.py model.pt
"""

import argparse
from pathlib import Path

# PyTorch 2.16 no longer offers these two as torch.jit.script and torch.jit.save.
from torch.jit._script import script
from torch.jit._serialization import save

import dlinspect
from tiny_transformer import TinyTransformer

CONFIG = Path(__file__).resolve().parents[1] / "configs" / "inference.yaml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    file = parser.parse_args().file
    save(script(dlinspect.for_export(TinyTransformer(), CONFIG)), file)
    print(f"Saved {file}")


if __name__ == "__main__":
    main()
