"""`stagecoach generate`"""

import json
import sys
from argparse import Namespace
from contextlib import aclosing

from cluster.errors import RequestError
from serving.cli.arguments import settings_of
from serving.core.options import Options


def run(arguments: Namespace) -> None:
    settings = settings_of(arguments)
    if "spares" not in settings.cluster.model_fields_set:  # One answer is too short to use one.
        settings = settings.updated(spares=0)
    options = Options.checked(
        **{k: v for k, v in vars(arguments).items() if k in Options.model_fields}
    )
    if not arguments.prompt:
        raise RequestError("the prompt is empty")
    from serving.cli.starting import started
    from serving.core.generation import Chat

    with started(settings) as local:
        stages = local.pipeline.describe()["stages"]
        chat = Chat([{"role": "user", "content": arguments.prompt}])
        generation = local.prepare([chat if arguments.chat else arguments.prompt], options)
        if arguments.json:
            [answer] = local.run(generation.whole())
            names = "text", "reasoning", "token_ids", "finish_reason"
            fields = {name: getattr(answer, name) for name in names}
            print(
                json.dumps(fields | {"prompt_token_ids": generation.prompt_of(0), "stages": stages})
            )
            return

        async def stream() -> None:
            async with aclosing(generation.pieces()) as arriving:
                async for [piece] in arriving:
                    print(piece.reasoning, end="", file=sys.stderr, flush=True)
                    print(piece.text, end="\n" if piece.finish_reason else "", flush=True)

        local.run(stream())
