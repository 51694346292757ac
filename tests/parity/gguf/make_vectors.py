"""Write `files/vectors.json`: llama.cpp's ids for each case's text, and the ids that end answers.

python -m tests.parity.gguf.make_vectors LLAMA_CPP_BIN
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.parity.gguf.edited import write
from tests.parity.gguf.vocabularies import CASES, VECTORS


def vector(programs, path, text):
    command = Path(programs, "llama-tokenize"), "-m", path, "--stdin", "--ids", "--no-escape"
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    ends = sorted(map(int, re.findall(rb"EOG token += (\d+)", done.stderr)))
    return {"ids": json.loads(done.stdout), "ends": ends}


if __name__ == "__main__":
    by_vector = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, (keys, text) in CASES.items():
            found = vector(sys.argv[1], write(Path(folder, "case.gguf"), keys), text)
            by_vector.setdefault(str(found), {"names": [], **found})["names"].append(name)
    VECTORS.write_text("[\n" + ",\n".join(map(json.dumps, by_vector.values())) + "\n]\n")
