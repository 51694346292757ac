"""The grammar of a whole answer: unconstrained reasoning, then tool calls or structured text."""

from serving.core.chat.calls import Calling
from serving.core.chat.formats import Thinking
from serving.core.chat.layout import is_marked
from serving.core.grammar.calls import tool_calls
from serving.core.grammar.layouts import LayoutRules
from serving.core.grammar.rules import ANY_TEXT
from serving.core.options import Options


def constrains_calls(options: Options) -> bool:
    mode, allowed, _ = options.tool_rule
    is_strict = any(function.get("strict") for function in options.functions)
    return bool(options.functions and (mode == "required" or allowed or is_strict))


def grammar_of(
    options: Options, thinking: Thinking | None, calling: Calling | None, rules: LayoutRules
) -> str:
    """For options with a structure, or that constrain calls."""
    structure = rules.answer(options)
    channel = rules.layout(thinking.answer_channel) if thinking else ""
    end = rules.layout(thinking.answer_end) if thinking else ""
    answer = f"{channel} {structure or ANY_TEXT + '?'} {end and f'({end})?'}"
    if calling:
        form = calling.format
        calls, after_trigger = tool_calls(form, rules, options.functions, calling.several)
        if options.tool_rule.mode == "required":
            answer = calls
        elif structure or channel:
            answer = f"{calls} | {answer}"
        elif form.bare:
            answer = rf"{calls} | /\s*[^{{\s](?s:.*)/"
        elif is_marked(form.trigger):
            answer = f"{answer} | {rules.through(form.trigger)} {after_trigger}"
    if not thinking:
        return rules.source(answer)
    after = rules.layout(thinking.next_channel) or r"/\n{1,2}/?"
    thought = f"{rules.through(thinking.closer)} {after}"
    if not thinking.is_open:
        thought = rf"(/[\n ]/? {rules.layout(thinking.opener)} {thought})?"
    return rules.source(f"{thought} ({answer})")
