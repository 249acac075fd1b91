"""Where the checkout, the installed commands and the peers' sample files are."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
BIN = Path(sys.executable).parent
COMMAND = BIN / "dlinspect"
SAMPLES = ROOT.parent / "shared" / "samples"
