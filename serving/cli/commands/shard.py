"""`stagecoach shard`"""

from argparse import Namespace

from cluster.checkpoint.meta import Topology, rank_names
from cluster.errors import ConfigError
from cluster.plan.choosing.planner import ranges_for_equal_stages
from serving.cli.arguments import settings_of
from serving.cli.display.progress import Progress
from serving.cli.display.terminal import say


def run(arguments: Namespace) -> None:
    settings = settings_of(arguments)
    if not (stages := settings.split.stage_count) or settings.split.tp == "auto":
        raise ConfigError("shards need a number of stages (--stages or --layers) and a fixed --tp")
    from cluster.runtime.model_info import inspect_model

    with Progress() as progress:
        model = inspect_model(settings, progress.step)
        from cluster.model.loading.sharding import write_shards

        ranges = ranges_for_equal_stages(model.description, settings)
        degrees = settings.split.degree_of_each_stage
        write_shards(model.source, arguments.out, ranges, degrees, progress.step)
    for stage in range(stages):
        layers = " and ".join(f"{p.start}-{p.end - 1}" for p in ranges if p.stage == stage)
        folders = rank_names(list(Topology(ranges, degrees).ranks_of(stage)))
        say(f"stage {stage}: layers {layers} in {folders}")
    say(f"Wrote {arguments.out}")
