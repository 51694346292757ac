"""Start a pipeline in this process, for `generate` and `batch`."""

import contextlib
import sys
from collections.abc import Iterator

from cluster.config import Settings
from cluster.runtime.model_info import inspect_model
from cluster.runtime.ray_env.connect import preparing
from serving.cli import stop_on_signals
from serving.cli.display import drawing
from serving.cli.display.progress import Progress
from serving.local import LocalPipeline


@contextlib.contextmanager
def started(settings: Settings) -> Iterator[LocalPipeline]:
    with preparing(settings.cluster.address, {}):
        with Progress() as progress:
            model = inspect_model(settings, progress.step)
            progress.step("starting Ray")
            local = LocalPipeline(model, settings, progress.follow)
        with contextlib.closing(local):
            stop_on_signals()  # Ray has put in a handler of its own.
            drawing.show_split(local.pipeline.describe()["stages"], sys.stderr)
            yield local
