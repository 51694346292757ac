"""Request bodies. Null means absent, and unknown fields are ignored."""

import secrets
from typing import Any, Literal

from pydantic import Field

from cluster.errors import RequestError
from serving.api.openai.requests import Body
from serving.core.options import MOST_LOGPROBS, MOST_STOPS, Options
from serving.core.text.objects import as_object
from serving.core.text.tokenizer import Tokenizer


class Grammar(Body):
    type: Literal["json", "json_schema", "regex"]
    value: str | dict[str, Any]

    def as_option(self) -> dict[str, Any]:
        if self.type == "regex":
            return {"regex": self.value}
        schema = as_object(self.value)
        if self.type == "json_schema" and schema:
            schema = schema.get("schema", schema)  # Clients wrap it as {"name", "schema"}.
        if not isinstance(schema, dict):
            raise RequestError("the grammar's value should be a JSON schema", "grammar")
        return {"json_schema": schema}


class Parameters(Body):
    max_new_tokens: int | None = Field(None, ge=1, description="By default, all that fit.")
    do_sample: bool = False
    temperature: float | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    typical_p: float = Field(1.0, gt=0, le=1)
    seed: int | None = Field(None, ge=0, lt=2**64)
    repetition_penalty: float = Field(1.0, gt=0)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    stop: list[str] = Field([], max_length=MOST_STOPS)
    grammar: Grammar | None = None
    truncate: int | None = Field(None, ge=1, description="Keep the prompt's last tokens.")
    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: int = Field(0, ge=0, le=MOST_LOGPROBS)

    best_of: int = Field(1, description="Only 1 is supported.")
    watermark: bool = Field(False, description="Not supported.")
    adapter_id: str = Field("", description="Not supported.")

    @property
    def wants_details(self) -> bool:
        return self.details or self.decoder_input_details

    def options(self, stream: bool) -> Options:
        """Omitted parameters get no-op values, since TGI ignores `generation_config.json`."""
        for name in ("best_of", "watermark", "adapter_id"):
            if getattr(self, name) != Parameters.model_fields[name].default:
                raise RequestError(f"{name} is not supported", name)
        if stream and self.decoder_input_details:
            raise RequestError("decoder_input_details cannot be streamed", "decoder_input_details")
        temperature = self.temperature
        if temperature is None:
            temperature = float(any((self.do_sample, self.top_k, self.top_p, self.typical_p < 1)))
        # Chosen here so that the reply can report it. 53 bits fit a JavaScript number exactly.
        seed = secrets.randbits(53) if self.seed is None else self.seed
        return Options.checked(
            max_tokens=self.max_new_tokens,
            temperature=temperature,
            top_k=self.top_k or 0,
            top_p=self.top_p or 1.0,
            min_p=0.0,
            typical_p=self.typical_p,
            seed=seed if temperature else None,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            stop=self.stop,
            include_stop_str_in_output=True,
            logprobs=self.top_n_tokens if stream or self.wants_details else None,
            prompt_logprobs=0 if self.decoder_input_details else None,
            **(self.grammar.as_option() if self.grammar else {}),
        )


class GenerateBody(Body):
    inputs: str = Field(min_length=1)
    parameters: Parameters = Parameters.model_validate({})

    def truncated(self, tokenizer: Tokenizer, length: int) -> list[int]:
        """The last tokens of the prompt, after its BOS if it has one."""
        ids = tokenizer.encode(self.inputs)
        if len(ids) <= length:
            return ids
        first = ids[:1] if length > 1 and ids[0] in tokenizer.special_ids else []
        return first + ids[len(first) - length :]


class RootBody(GenerateBody):
    stream: bool = False
