"""Llama 1 to 3, SmolLM and SmolLM2. In GGUF files, Mistral and Mixtral go by this name too."""

from modules.models.family import Family


class Llama(Family):
    model_type = architecture = "llama"
    multimodal_types = ("idefics3", "smolvlm")
    gguf_permutes_heads = True

    attention_bias: bool = False
    mlp_bias: bool = False
