"""The model that the clients' server serves."""

import torch

from tests.support import tiny


def save(folder):
    tiny.save_model(
        folder, dtype=torch.bfloat16, tie_word_embeddings=True, max_position_embeddings=4096
    )
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_bos_token = True
    tokenizer.chat_template = tiny.tool_template()
    tokenizer.save_pretrained(folder)
    return str(folder)
