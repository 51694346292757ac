"""The formats that `--tool-call-parser` names, and those that a template does not show."""

from serving.core.chat.formats import CallFormat, Envelope, Literals, Spelling, Tagged, Thinking

HERMES = CallFormat(("<tool_call>\n",), "\n</tool_call>", "\n", syntax=Envelope())
_PARAMETERS = Envelope("name", "parameters", '{"name": "{name}", "parameters": ')
# Llama's templates refuse a history with two calls in one message.
LLAMA = CallFormat(("",), "", None, "<|python_tag|>", syntax=_PARAMETERS, bare=True)
MISTRAL = CallFormat(("",), "", ", ", "[TOOL_CALLS] [", "]", Envelope(), ids="short")
MISTRAL_NAME_FIRST = CallFormat(
    ("[TOOL_CALLS]{name}[ARGS]", "[TOOL_CALLS]{name}[CALL_ID]{word}[ARGS]"), ids="short"
)
GRANITE = CallFormat(("",), "", ", ", "<|tool_call|>[", "]", Envelope())
QWEN_XML = CallFormat(
    ("<tool_call>\n<function={name}>\n",),
    "</function>\n</tool_call>",
    "\n",
    syntax=Tagged((Spelling("<parameter={key}>\n", "\n</parameter>\n"),)),
)
SEED = CallFormat(
    ("<seed:tool_call>\n<function={name}>\n",),
    "</function>\n</seed:tool_call>",
    "\n",
    syntax=Tagged((Spelling("<parameter={key}>", "</parameter>\n"),)),
)
GLM = CallFormat(
    ("<tool_call>{name}\n",),
    "</tool_call>",
    "\n",
    syntax=Tagged((Spelling("<arg_key>{key}</arg_key>\n<arg_value>", "</arg_value>\n"),)),
    end="<|observation|>",
)
HARMONY = CallFormat(
    (
        "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
        "<|channel|>{word} to=functions.{name} {word}<|message|>",
        " to=functions.{name}<|channel|>{word} <|constrain|>json<|message|>",
        " to=functions.{name}<|channel|>{word} {word}<|message|>",
    ),
    separator=None,
    end="<|call|>",
)
GEMMA = CallFormat(
    ("<|tool_call>call:{name}",),
    "<tool_call|>",
    syntax=Literals("{}", ":", ",", '<|"|>', ("true", "false", "null"), is_raw=True),
    end="<|tool_response>",
)
DEEPSEEK = CallFormat(
    ("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>",),
    "<｜tool▁call▁end｜>",
    opener="<｜tool▁calls▁begin｜>",
    closer="<｜tool▁calls▁end｜>",
)
DEEPSEEK_FENCED = DEEPSEEK._replace(
    heads=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",),
    tail="\n```<｜tool▁call▁end｜>",
    separator="\n",
)
KIMI = CallFormat(
    ("<|tool_call_begin|>functions.{name}:{word}<|tool_call_argument_begin|>",),
    "<|tool_call_end|>",
    opener="<|tool_calls_section_begin|>",
    closer="<|tool_calls_section_end|>",
    ids="functions.{name}:{index}",
)
PYTHON = Literals("()", "=", ", ", "'", ("True", "False", "None"), nests_json=True)
PYTHONIC = CallFormat(("{name}",), "", ", ", "<|tool_call_start|>[", "]<|tool_call_end|>", PYTHON)
PYTHONIC_RAW = PYTHONIC._replace(syntax=PYTHON._replace(is_raw=True))

# Of each name's formats, the first that reads what the template writes is taken, or else the first.
PARSERS = {
    "deepseek": (DEEPSEEK, DEEPSEEK_FENCED),
    "gemma": (GEMMA,),
    "glm": (GLM,),
    "granite": (GRANITE,),
    "harmony": (HARMONY,),
    "hermes": (HERMES,),
    "kimi": (KIMI,),
    "llama": (LLAMA,),
    "mistral": (MISTRAL, MISTRAL_NAME_FIRST),
    "pythonic": (PYTHONIC, PYTHONIC_RAW),
    "qwen-xml": (QWEN_XML,),
    "seed": (SEED,),
}
# These models write more forms than their templates do, or need ids that their templates take on
# trust.
WIDER_THAN_SHOWN = HARMONY, LLAMA, KIMI

# A template that never writes a call out may still name its tags. These name none, or few.
HINTED = {"List of tools: ": PYTHONIC, "Environment: ipython": LLAMA}

THINK = Thinking("<think>", "</think>")
CHANNELS = Thinking(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    frames=(
        "<|channel|>{word}<|message|>",
        "<|channel|>{word} <|constrain|>{word}<|message|>",
        "<|start|>assistant",
        "<|end|>",
        "<|return|>",
    ),
    next_channel="<|start|>assistant",
    answer_channel="<|channel|>final<|message|>",
)
# Each with what its template or its vocabulary contains.
UNSHOWN_THINKING = {
    "<response></response>": THINK._replace(frames=("<response>", "</response>")),
    "</think>": THINK,
    "[/THINK]": Thinking("[THINK]", "[/THINK]"),
    "<|inner_suffix|>": Thinking("<|inner_prefix|>", "<|inner_suffix|>"),
}
