"""Which file stands for the model in a folder."""

import re
from pathlib import Path

from arrayops._io.errors import refusal
from arrayops._io.gguf import shard_path
from arrayops._io.safetensors import INDEX_SUFFIX

# The hub's names win over whatever else a repository carries, such as an adapter or a second copy.
_HUB_NAMES = ("model.safetensors", "model" + INDEX_SUFFIX)


def find_model(folder: Path) -> Path:
    files = {path.name: path for path in sorted(folder.iterdir()) if not path.name.startswith(".")}
    for name in _HUB_NAMES:
        if name in files:
            return files[name]

    def ending(suffix: str) -> list[Path]:
        return [path for name, path in files.items() if name.lower().endswith(suffix) and not path.is_dir()]

    one_shard_each = {shard_path(path, 1): path for path in ending(".gguf")}
    models = [*one_shard_each.values(), *(ending(INDEX_SUFFIX) or ending(".safetensors"))]
    if not models:
        raise refusal(folder, "it holds no .gguf or .safetensors file")
    for model in models:
        if re.search(r"-[0-9]+-of-(?!0*1\.)[0-9]+\.safetensors$", model.name, re.IGNORECASE):
            raise refusal(folder, f"it holds the shard {model.name!r}, but no '*{INDEX_SUFFIX}'")
    if len(models) > 1:
        raise refusal(folder, f"it holds several models, so name one: {[model.name for model in models]}")
    return models[0]
