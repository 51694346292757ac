"""From the body of a completion or a chat to its reply."""

from cluster.config.parts import ModelSettings
from serving.api.openai.errors import UnknownModelError
from serving.api.openai.replies import ChatReply, CompletionReply, Reply
from serving.api.openai.requests import ChatBody, GenerationBody
from serving.core.generation import Generator

_NO_NAME = "tgi", "dummy"  # What clients of Text Generation Inference send when given no model.


def check_model(settings: ModelSettings, name: str | None) -> None:
    if name and name not in (settings.name, settings.model, *_NO_NAME):
        message = f"the model '{name:.200}' is not served here; '{settings.name}' is"
        raise UnknownModelError(message, "model")


async def prepare_reply(generator: Generator, body: GenerationBody) -> Reply:
    """Every refusal comes from here. Nothing runs until the reply is read."""
    settings = generator.settings
    check_model(settings, body.model)
    generation = await generator.prepare(body.prompts(), body.options())
    kind = ChatReply if isinstance(body, ChatBody) else CompletionReply
    return kind(body, generation, generator.tokenizer, settings.name)
