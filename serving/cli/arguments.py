"""The subcommands and their flags."""

import argparse
import os
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from cluster import __version__
from cluster.config import Settings, load_settings
from cluster.config.parts import KEY_VARIABLE, TOKEN_VARIABLE, ServerSettings
from cluster.config.settings import FIELDS
from cluster.config.split import SPLIT_FLAGS
from cluster.runtime.membership.view import ADDRESS_KEYS
from cluster.validation import Secret
from serving.api.guards.loopback import is_loopback
from serving.cli.display.terminal import note, wrapped
from serving.cli.examples import path_or_example
from serving.cli.own_cluster import use_own_cluster

URL = "http://127.0.0.1:8000"
_MODEL = "a Hub id, a folder, FILE.gguf, OWNER/REPO:Q4_K_M, or a YAML file of settings"
_HTTP_ONLY = set(ServerSettings.model_fields)
_API_ONLY = _HTTP_ONLY | {"served_model_name", "tool_call_parser"}  # Batch files use these too.
_WIDEST_CHOICES = 32  # A longer list goes into the help's text, which can wrap.


class _Help(argparse.HelpFormatter):
    """argparse's own would break an address or a flag at a hyphen, or wherever the line ends."""

    def _split_lines(self, text: str, width: int) -> list[str]:
        return wrapped(text, width)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return "\n".join(indent + line for line in wrapped(text, width))

    def _format_args(self, action: argparse.Action, default_metavar: str) -> str:
        if _has_many_choices(action):
            return "NAME"
        return super()._format_args(action, default_metavar)

    def _get_help_string(self, action: argparse.Action) -> str | None:
        if not _has_many_choices(action):
            return action.help
        return f"{action.help}. One of {str(action.metavar).replace('|', ', ')}"


def _has_many_choices(action: argparse.Action) -> bool:
    return len(action.metavar or "") > _WIDEST_CHOICES


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # A later flag would break an abbreviation.
        super().__init__(allow_abbrev=False, formatter_class=_Help, **options)
        self._negative_number_matcher = re.compile(r"-\d")  # As in `--offsets -1,1`.

    def error(self, message: str) -> NoReturn:
        message = re.sub(r"(-(?:api.?key|token)s?[= ])\S+", r"\1...", message)  # Never echo a key.
        note(f"stagecoach: error: {message} (see `{self.prog} --help`)")
        self.exit(2)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="stagecoach", description="Serve a language model across machines.")
    parser.add_argument("--version", action="version", version=f"stagecoach {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose)

    serve = command("serve", "serve a model over HTTP")
    serve.add_argument("model", metavar="MODEL", type=path_or_example, help=_MODEL)
    serve.add_argument("--default-stages", type=int, help=argparse.SUPPRESS)  # For `make serve`.
    serve.add_argument(
        "--detach",
        action="store_true",
        help="return once it answers, and go on serving until `stagecoach stop`",
    )
    _add_settings(serve)

    generate = command("generate", "continue one prompt and exit")
    generate.add_argument("model", metavar="MODEL", type=path_or_example, help=_MODEL)
    generate.add_argument("--prompt", required=True, metavar="TEXT", help="the text to continue")
    generate.add_argument("--chat", action="store_true", help="send it as a chat message")
    generate.add_argument("--max-tokens", type=int, default=128, help="default 128")
    generate.add_argument("--temperature", type=float, help="0 is greedy")
    generate.add_argument("--top-p", type=float)
    generate.add_argument("--top-k", type=int)
    generate.add_argument("--seed", type=int)
    generate.add_argument("--stop", action="append", metavar="TEXT", help="may be repeated")
    generate.add_argument("--ignore-eos", action="store_true")
    generate.add_argument("--json", action="store_true", help="print token ids and stages too")
    _add_settings(generate, _API_ONLY | {"replicas"})

    batch = command("batch", "answer an OpenAI Batch file, or resume doing so")
    batch.add_argument("model", metavar="MODEL", type=path_or_example, help=_MODEL)
    batch.add_argument("-i", "--input", required=True, metavar="FILE", help="one request a line")
    batch.add_argument(
        "-o", "--output", required=True, metavar="FILE", help="a new file, or one to resume"
    )
    _add_settings(batch, _HTTP_ONLY | {"replicas"})

    plan = command("plan", "show the split that would be served, without loading weights")
    plan.add_argument("model", metavar="MODEL", type=path_or_example, help=_MODEL)
    plan.add_argument(
        "--cluster",
        metavar="FILE",
        type=path_or_example,
        help="nodes in YAML (default: the live cluster)",
    )
    plan.add_argument("--json", action="store_true")
    _add_settings(plan, _API_ONLY | {"chat_template"})

    shard = command("shard", "write one folder for each rank, so a node needs only its own")
    shard.add_argument("model", metavar="MODEL", type=path_or_example, help=_MODEL)
    shard.add_argument("out", metavar="OUT", help="a new or empty folder")
    _add_settings(shard, FIELDS.keys() - {*SPLIT_FLAGS, "revision"} | {"nodes"})

    consolidate = command("consolidate", "merge shards into a folder that Transformers loads")
    consolidate.add_argument("folder", metavar="FOLDER")
    consolidate.add_argument("out", metavar="OUT", help="a new or empty folder")

    status = command("status", "show the running pipeline")

    drain = command("drain", "move every layer off a node while serving")
    drain.add_argument("node", metavar="NODE", help="an address, name, id or label=value")
    drain.add_argument("--undo", action="store_true", help="let the node be used again")
    repartition = command("repartition", "change the split while serving")
    _add_settings(repartition, FIELDS.keys() - set(SPLIT_FLAGS))
    repartition.add_argument("--replica", type=int, help="only this one (default: each in turn)")
    for client in (status, drain, repartition):
        client.add_argument("--url", default=URL, help=f"default: this member's own, or {URL}")
        client.add_argument(
            "--api-key",
            type=_key,
            default=os.environ.get(KEY_VARIABLE) or None,
            metavar="KEY",
            help=f"the server's key (default: ${KEY_VARIABLE})",
        )
        client.add_argument("--json", action="store_true")

    doctor = command("doctor", "check every node and link of the cluster")
    doctor.add_argument(
        "model",
        metavar="MODEL",
        type=path_or_example,
        nargs="?",
        help="check that nodes can read it",
    )
    doctor.add_argument("--address", help=FIELDS["address"].description)
    doctor.add_argument("--timeout", type=float, default=20, help="seconds a node has to answer")
    doctor.add_argument("--json", action="store_true")

    up = command("up", "start a cluster on this machine, and print the line that joins another")
    up.add_argument("--port", type=_between(1, 65535), help="where others join (default 6379)")
    up.add_argument(
        "--dashboard-port",
        type=_between(1, 65535),
        metavar="PORT",
        help="for `ray job submit`, on loopback (default 8265)",
    )
    join = command("join", "add this machine to a cluster")
    join.add_argument(
        "head",
        metavar="HOST:PORT",
        nargs="?",
        help="as `stagecoach up` printed it (default: the cluster that this machine was in)",
    )
    token = os.environ.get(TOKEN_VARIABLE) or None
    join.add_argument(
        "--token", type=_key, default=token, help=f"default: ${TOKEN_VARIABLE}, or else a prompt"
    )
    for node in (up, join):
        node.add_argument("--host", help="this machine's address or interface, if it has several")
        node.add_argument(
            "--cpus", type=_between(0, 4096), metavar="N", help="cores for stages (default: all)"
        )
        for key in ADDRESS_KEYS:
            node.add_argument(
                f"--{'api-' * (key in ('host', 'port'))}{key.replace('_', '-')}",
                dest=f"api_{key}",
                metavar=key.split("_")[-1].upper(),
                help=f"as `serve --{key.replace('_', '-')}`, for this machine's own API",
            )
    remove = command("remove", "take a machine out of the cluster for good, and change the secrets")
    remove.add_argument("machine", metavar="MACHINE", help="its name or address, as in `status`")
    stop = command("stop", "stop a model that the cluster serves")
    stop.add_argument("name", metavar="NAME", nargs="?", help="or its route, if there are several")
    stop.add_argument("--force", action="store_true", help="end open requests at once")
    logs = command("logs", "show the log of the cluster's servers, and of this machine")
    logs.add_argument("-f", "--follow", action="store_true", help="and then each new line")
    logs.add_argument(
        "-n", "--lines", type=_between(0, 1_000_000), default=100, metavar="N", help="default 100"
    )
    service = command("service", "have systemd return this machine to its cluster at each boot")
    service.add_argument("action", choices=["install", "uninstall", "show"])
    down = command("down", "move this machine's layers away, and end what `up` or `join` started")
    down.add_argument("--force", action="store_true", help="end at once, as if the machine died")
    down.add_argument(
        "--timeout", type=_between(1, 86400), default=1800, help="seconds to wait (default 1800)"
    )
    return parser.parse_args(argv)


def _between(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"should be from {least} to {most}")
        return int(text)

    return number


def _key(text: str) -> str:
    """An HTTP library would quote a malformed header in its error."""
    try:
        return TypeAdapter(Secret).validate_python(text).get_secret_value()
    except ValidationError as error:
        raise argparse.ArgumentTypeError(error.errors()[0]["ctx"]["error"]) from None


def _add_settings(parser: argparse.ArgumentParser, skipped: set[str] | None = None) -> None:
    group = parser.add_argument_group("settings (each is also a YAML key)")
    for name, field in FIELDS.items():
        if field.description and name not in (skipped or ()):
            default = "" if field.default in (None, ()) else f" (default {field.default})"
            kinds = field.annotation, *get_args(field.annotation)[:1]  # The second, if optional.
            choices = next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), ())
            group.add_argument(
                f"--{name.replace('_', '-')}",
                metavar="|".join(choices) or name.split("_")[-1].upper(),
                help=field.description + default,
            )


def settings_of(arguments: argparse.Namespace) -> Settings:
    given = {name: value for name, value in vars(arguments).items() if name in FIELDS}
    settings = load_settings(**given)
    server = settings.server
    if arguments.command == "serve" and not server.api_key and not is_loopback(server.host):
        warnings.warn(
            f"anyone who can reach {server.host} port {server.port} can use this server: "
            f"set {KEY_VARIABLE} or --api-key",
            stacklevel=1,
        )
    if arguments.command in ("shard", "serve") or vars(arguments).get("cluster"):
        return settings
    address = use_own_cluster(settings.cluster.address)
    return settings.updated(address=address) if address else settings
