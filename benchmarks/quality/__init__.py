"""What quantizing costs a model, with our encoders and with llama.cpp's."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

sys.path.append(str(ROOT / "examples"))  # The decoder's modules import each other by their bare names.
