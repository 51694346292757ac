"""The versions that all members must share, since Ray sends pickled objects between them."""

import hashlib
import json
import os
import sys
from importlib import metadata
from pathlib import Path

from cluster import __version__
from cluster.errors import PipelineError

VARIABLE = "STAGECOACH_VERSIONS"  # A daemon gives its Ray those that it started with, as JSON.
UPGRADED = "has had its code changed since it joined: run `down` and `join` there"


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


def have_changed() -> bool:
    """Since this machine joined. Never on a Ray that no daemon started."""
    return VARIABLE in os.environ and json.loads(os.environ[VARIABLE]) != installed()


def check_unchanged() -> None:
    if have_changed():
        raise PipelineError(f"its node {UPGRADED}")
