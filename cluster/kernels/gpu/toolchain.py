"""What Triton needs of a machine, besides a GPU."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path


def missing() -> list[str]:
    """Triton builds a small C extension on first use, and slim images lack the means."""
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    headers = Path(sysconfig.get_config_var("INCLUDEPY"))
    needs = {
        "the package triton": importlib.util.find_spec("triton"),
        f"a C compiler ({' or '.join(compilers)})": any(map(shutil.which, compilers)),
        f"Python.h in {headers} (in Debian, python3-dev)": (headers / "Python.h").is_file(),
    }
    return [name for name, is_there in needs.items() if not is_there]
