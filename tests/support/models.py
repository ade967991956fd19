"""Model files for tests: real ones in other formats, and tiny random ones of other architectures."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file

from modules.loaders.files import locate
from tests.support.servers import MODEL


def write_gguf(path, folder):
    """A Llama in Q8_0, or an LFM2 or a Gemma 3 in 32-bit floats."""
    import gguf

    config = transformers.AutoConfig.from_pretrained(folder).to_dict()
    architecture = config["model_type"].removesuffix("_text")
    is_llama = architecture == "llama"
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    kinds = config.get("layer_types") or ["full_attention"] * config["num_hidden_layers"]
    writer.add_head_count_kv([config["num_key_value_heads"] * (kind != "conv") for kind in kinds])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_freq_base(config["rope_parameters"].get("rope_theta", 10_000))
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps") or config["norm_eps"])
    if architecture == "lfm2":
        writer.add_shortconv_l_cache(config["conv_L_cache"])
    if architecture == "gemma3":
        writer.add_sliding_window(config["sliding_window"])
    writer.add_sampling_temp(0.7)
    writer.add_sampling_penalty_repeat(1.05)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    pieces = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    added = {entry["content"] for entry in tokenizer["added_tokens"]}
    writer.add_token_list(pieces)
    writer.add_token_types([gguf.TokenType.CONTROL if piece in added else gguf.TokenType.NORMAL for piece in pieces])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads((folder / "tokenizer_config.json").read_text())["chat_template"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        values, target = tensor.float().numpy().squeeze(), names.get_name(name, try_suffixes=(".weight",))
        if is_llama and ("q_proj" in name or "k_proj" in name):  # it rotates neighbours, not the halves of a head
            values = values.reshape(-1, 2, 32, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        if values.ndim == 1 or not is_llama:
            writer.add_tensor(target, values)
        else:
            kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(target, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_tiny(folder, model_type, **changes):
    sizes = {"vocab_size": 49152, "hidden_size": 128, "num_hidden_layers": 2, "initializer_range": 0.08}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "intermediate_size": 192}
    config = transformers.AutoConfig.for_model(model_type, **sizes | tokens | heads | changes)
    torch.manual_seed(0)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    model = auto.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or "norm" in name:  # they start as 0 and 1, which would hide a mix-up
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return copy_tokenizer(folder)


def copy_tokenizer(folder):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(locate(MODEL) / name, folder)
    return folder
