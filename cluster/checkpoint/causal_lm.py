"""A text config's language model, even where Transformers has it only inside a multimodal one."""

import importlib
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput


def model_class(config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    """The class with a head or else, if there is one, the decoder alone."""
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    try:
        module = importlib.import_module(
            type(config).__module__.replace(".configuration_", ".modeling_")
        )
    except ImportError:
        return None
    stem = type(config).__name__.removesuffix("Config")
    return getattr(module, f"{stem}ForCausalLM", None) or getattr(module, f"{stem}Model", None)


def has_head(found: type[PreTrainedModel] | None) -> bool:
    return found is not None and found.can_generate()


def build(config: PreTrainedConfig, **options: Any) -> PreTrainedModel:
    found = model_class(config)
    assert found
    model = found._from_config(config, **options)
    return model if has_head(found) else _WithHead(model)


class _WithHead(nn.Module):
    """As much of a `PreTrainedModel` as a stage uses."""

    base_model_prefix = "model"

    def __init__(self, decoder: PreTrainedModel) -> None:
        super().__init__()
        self.model, self.config = decoder, decoder.config
        self.lm_head = nn.Linear(self.config.hidden_size, self.config.vocab_size, bias=False)
        is_tied = getattr(self.config, "tie_word_embeddings", False)
        self.all_tied_weights_keys = (
            {"lm_head.weight": "model.embed_tokens.weight"} if is_tied else {}
        )

    @property
    def base_model(self) -> PreTrainedModel:
        return self.model

    def get_input_embeddings(self) -> nn.Module:
        return self.model.get_input_embeddings()

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head

    def forward(self, logits_to_keep: torch.Tensor, **inputs: Any) -> CausalLMOutput:
        hidden = self.model(**inputs).last_hidden_state
        return CausalLMOutput(logits=self.lm_head(hidden[:, logits_to_keep]))
