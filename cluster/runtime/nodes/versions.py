"""The versions that all members must share, since Ray sends pickled objects between them."""

import hashlib
import sys
from importlib import metadata
from pathlib import Path

from cluster import __version__


def installed() -> dict[str, str]:
    """Read from disk at each call. Two checkouts may share a version number."""
    root, code = Path(__file__).parents[3], hashlib.sha256()
    for path in sorted(p for name in ("cluster", "serving") for p in (root / name).rglob("*.py")):
        code.update(path.read_bytes())
    return {
        "Python": "{}.{}".format(*sys.version_info),
        "Ray": metadata.version("ray"),
        "Transformers": metadata.version("transformers"),
        "Stagecoach": f"{__version__}-{code.hexdigest()[:8]}",
    }
