"""llama.cpp's converter, in one child process for any number of models."""

import contextlib
import io
import logging
import multiprocessing
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tokenizers import models

from tests.support import tiny

_script = {}


@contextlib.contextmanager
def converter(source):
    """Gives a function of the converter's arguments. Enter it before any kernel starts threads."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _load, [source]) as child:
        child.submit(int).result()
        yield lambda *arguments: child.submit(_convert, list(map(str, arguments))).result()


def _load(source):
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]  # The converter has a newer one of its own.
    sys.path.insert(0, str(source))
    _script.update(runpy.run_path(str(Path(source, "convert_hf_to_gguf.py"))))
    import conversion

    logging.disable(logging.WARNING)
    sys.stderr = io.StringIO()  # Its progress bars.
    conversion.load_all_models()
    # The converter knows each tokenizer by a digest, and ours is none of those.
    conversion.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    for model in _models():
        model.set_vocab = conversion.TextModel._set_vocab_gpt2


def _models():
    return [one for kind in _script["ModelBase"]._model_classes.values() for one in kind.values()]


def _convert(arguments):
    """It keeps flags and unfinished tensors in its classes, where the next model finds them."""
    classes = {base for model in _models() for base in model.__mro__ if base is not object}
    before = {one: dict(vars(one)) for one in classes}
    sys.argv[1:] = arguments
    try:
        _script["main"]()
    except SystemExit:
        raise RuntimeError("the converter refused it") from None
    finally:
        for one, old in before.items():
            for name in [name for name, new in vars(one).items() if old.get(name, one) is not new]:
                setattr(one, name, old[name]) if name in old else delattr(one, name)


def tokenizer():
    """A GGUF file's vocabulary must have merges. With these it is as large as the model's."""
    plain = tiny.byte_tokenizer()
    merges = [("h", "e"), ("l", "l"), ("he", "ll"), ("Ġ", "w"), ("1", "2")]
    merges += [(a, b) for a in "tuvwxyz" for b in "aeiou"] + [("q", "u"), ("c", "h")]
    vocab = plain.get_vocab() | {"".join(pair): tiny.EOS + 1 + i for i, pair in enumerate(merges)}
    plain.backend_tokenizer.model = models.BPE(vocab, merges)
    return plain
