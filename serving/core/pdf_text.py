"""A program that reads a PDF on its input and writes its text, or a problem, as JSON.

A small PDF can take any amount of time and memory to read, and only a process can be held to a
limit of either. It imports nothing of ours, so that it starts quickly.
"""

import io
import json
import resource
import sys


def _read(most_characters: int) -> dict[str, str]:
    import pypdf

    try:
        pages, size, has_text = [], 0, False
        for number, page in enumerate(pypdf.PdfReader(io.BytesIO(sys.stdin.buffer.read())).pages):
            text = page.extract_text().strip()
            has_text |= bool(text)
            pages.append(
                f"[Page {number + 1}]\n{text}" if text else f"[Page {number + 1}: no text]"
            )
            if (size := size + len(pages[-1])) > most_characters:
                return {"problem": f"it has more than {most_characters} characters"}
    except pypdf.errors.FileNotDecryptedError:
        return {"problem": "it needs a password"}
    except (MemoryError, pypdf.errors.LimitReachedError):
        return {"problem": "it takes too much memory to read"}
    return {"text": "\n\n".join(pages)} if has_text else {"problem": "its pages have no text"}


if __name__ == "__main__":
    seconds, memory_bytes, characters = map(int, sys.argv[1:])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
    resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    json.dump(_read(characters), sys.stdout)
