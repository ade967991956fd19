"""ExLlamaV2's interface over a transformers model. Each call is bound to the real package's signature."""

import ast
import importlib.util
import inspect
import sys
from pathlib import Path

import torch
import transformers

from modules.loaders.exllama import ExllamaLoader
from modules.loaders.torch_common.description import describe


def open_loader(folder, context_size, only_gpu=None):
    info = describe(folder, transformers.AutoConfig.from_pretrained(folder), folder.name, "ExLlamaV2", context_size)
    return ExllamaLoader(sys.modules[__name__], folder, info, only_gpu)


def real_class(file, name):
    """Read from the source, because importing the package compiles CUDA code."""
    source = Path(importlib.util.find_spec("exllamav2").origin).with_name(file).read_text(encoding="utf-8")
    return next(node for node in ast.parse(source).body if isinstance(node, ast.ClassDef) and node.name == name)


def real_attributes(file, name):
    nodes = ast.walk(real_class(file, name))
    return {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}


def bound(file, class_name, method, positional, named):
    function = next(node for node in real_class(file, class_name).body if getattr(node, "name", None) == method)
    arguments = function.args.args[1:]
    defaults = [inspect.Parameter.empty] * (len(arguments) - len(function.args.defaults))
    defaults += map(ast.literal_eval, function.args.defaults)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    call = inspect.Signature(
        [inspect.Parameter(a.arg, kind, default=d) for a, d in zip(arguments, defaults, strict=True)]
    ).bind(*positional, **named)
    call.apply_defaults()
    return call.arguments


class ExLlamaV2Config:
    def __init__(self, *positional, **named):
        self.folder = bound("config.py", "ExLlamaV2Config", "__init__", positional, named)["model_dir"]
        config = transformers.AutoConfig.from_pretrained(self.folder)
        for name in ("num_hidden_layers", "num_key_value_heads", "head_dim"):
            setattr(self, name, getattr(config, name))
        self.sliding_window, self.no_sdpa, self.no_flash_attn = 0, False, False

    def arch_compat_overrides(self, *positional, **named):
        bound("config.py", "ExLlamaV2Config", "arch_compat_overrides", positional, named)

    def __setattr__(self, name, value):
        assert name == "folder" or name in real_attributes("config.py", "ExLlamaV2Config")
        super().__setattr__(name, value)


class ExLlamaV2Cache:
    def __init__(self, *positional, **named):
        assert {"max_seq_len", "current_seq_len"} <= real_attributes("cache.py", "ExLlamaV2CacheBase")
        self.max_seq_len = bound("cache.py", "ExLlamaV2Cache", "__init__", positional, named)["max_seq_len"]
        self.current_seq_len, self.tokens = 0, []

    def copy_states(self, *positional, **named):
        call = bound("cache.py", "ExLlamaV2CacheBase", "copy_states", positional, named)
        assert call["from_columns"] == call["to_columns"] <= call["target"].max_seq_len
        assert (call["from_column"], call["to_column"], call["from_row"], call["to_row"]) == (0, 0, 0, 0)
        assert call["from_rows"] == call["to_rows"] == 1
        call["target"].tokens = self.tokens[: call["from_columns"]]


class ExLlamaV2:
    def __init__(self, *positional, **named):
        self.config = bound("model.py", "ExLlamaV2", "__init__", positional, named)["config"]

    def load_autosplit(self, *positional, **named):
        assert isinstance(bound("model.py", "ExLlamaV2", "load_autosplit", positional, named)["cache"], ExLlamaV2Cache)
        self.module = transformers.AutoModelForCausalLM.from_pretrained(self.config.folder, dtype=torch.float32)

    def load(self, *positional, **named):
        self.gpu_split = bound("model.py", "ExLlamaV2", "load", positional, named)["gpu_split"]
        self.load_autosplit(ExLlamaV2Cache(self))

    def forward(self, *positional, **named):
        call = bound("model.py", "ExLlamaV2", "forward", positional, named)
        cache, new = call["cache"], call["input_ids"][0].tolist()
        assert cache.current_seq_len <= len(cache.tokens) and cache.current_seq_len + len(new) <= cache.max_seq_len
        cache.tokens = cache.tokens[: cache.current_seq_len] + new
        cache.current_seq_len += len(new)
        if call["preprocess_only"]:
            return None
        mask = torch.full((len(cache.tokens),) * 2, -torch.inf).triu(1)
        if not self.masks_prompts():
            mask[-len(new) :] = 0
        rows = 1 if call["last_id_only"] else len(new)
        return self.module(torch.tensor([cache.tokens]), mask[None, None], logits_to_keep=rows).logits

    def masks_prompts(self):
        """As the package behaves without flash-attn."""
        return self.config.no_sdpa
