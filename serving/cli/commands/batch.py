"""`stagecoach batch`"""

from argparse import Namespace
from functools import partial
from pathlib import Path

from cluster.checkpoint.files import with_sound_parts
from cluster.checkpoint.pinning import identity_of, pinned
from cluster.checkpoint.source import ModelSource
from cluster.config import Settings
from cluster.runtime.model_info import read_template
from serving.batch.conditions import WEIGHTS, conditions_of
from serving.batch.fingerprint import model_prefix, precisions_of
from serving.batch.job import Job, resumed
from serving.batch.keeping import kept
from serving.cli.arguments import settings_of
from serving.cli.display.progress import Progress, counting
from serving.cli.display.terminal import note


def run(arguments: Namespace) -> None:
    settings = settings_of(arguments)
    source, target = Path(arguments.input).expanduser(), kept(Path(arguments.output).expanduser())
    template = read_template(settings.model.chat_template)
    with Progress() as progress:
        found = ModelSource.of(settings.model)
        model = pinned(with_sound_parts(found, progress.step), progress.step)
    identity = identity_of(model)
    conditions = conditions_of(identity, template, settings)
    if identity.missing:
        del conditions[WEIGHTS]
    prefix, precisions = model_prefix(found), precisions_of(settings.model, model)
    with resumed(source, target, prefix, precisions, conditions) as job:
        try:
            if job.done < job.total:
                _answer(job, settings.updated(activations=precisions[job.output.precision]))
        finally:
            _sum_up(job)


def _answer(job: Job, settings: Settings) -> None:
    if job.done:
        note(f"resuming after {job.done:,} of {job.total:,} lines")
    from serving.api.offline import whole_reply
    from serving.cli.starting import started

    with started(settings) as local, counting("lines", job.done, job.total) as on_row:
        model = local.model
        job.output.confirm(conditions_of(identity_of(model.source), model.chat_template, settings))
        # As each request ends, another is already waiting.
        window = 2 * local.pipeline.status().max_running
        local.run(job.run(partial(whole_reply, local.generator), window, on_row))


def _sum_up(job: Job) -> None:
    output = job.output
    lines = [f"{job.done:,} of {job.total:,} lines have a row in {output.path.absolute()}"]
    if output.failures:
        lines.append(f"{output.failures:,} with an error, first: {output.first_failure:.300}")
    if job.done < job.total:
        lines.append("run the command again to answer the rest")
    note("\n".join(lines))
