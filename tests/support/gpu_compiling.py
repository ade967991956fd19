"""Compiles every launch of the GPU step for several cards, with none at hand. It must run without the interpreter."""

import json

import torch
import transformers
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from benchmarks.support.tapes import KERNELS, recording
from modules.loaders.batch import Feed
from modules.loaders.torch_common.paged_kv import PagedKv
from modules.loaders.triton.attention import TritonAttention
from modules.loaders.triton.dense import DenseForward
from modules.loaders.triton.inputs import Shape
from modules.models.config_json import spec_from_config

LLAMA = {"model_type": "llama", "hidden_size": 512, "num_attention_heads": 4, "num_key_value_heads": 1}
GEMMA = {"model_type": "gemma3_text", "hidden_size": 96, "head_dim": 256}
CAPPED = {"model_type": "gemma2", "hidden_size": 96, "head_dim": 96}
CARDS = {75: (torch.float16, [GEMMA]), 80: (torch.bfloat16, [LLAMA, CAPPED]), 90: (torch.bfloat16, [LLAMA])}


def launches(settings, dtype):
    config = transformers.AutoConfig.for_model(**settings, vocab_size=64, intermediate_size=96, num_hidden_layers=1)
    module = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    forward, kv = DenseForward(module, spec_from_config(config.to_dict()), 128), PagedKv()
    kv.reach(1)
    with torch.inference_mode(), recording(runs_kernels=False) as calls:
        for count in (1, 20):
            shape = Shape.of(feeds := [Feed([0] * count, 0, 1, [0, 1])])
            tokens = torch.zeros(count, dtype=torch.long)
            attention = TritonAttention(kv, shape, torch.from_numpy(shape.placed(feeds)), dtype == torch.float16)
            forward(tokens, tokens, None, attention, None)
    return [call for call in calls if any(call.function is kernel for kernel in KERNELS)]


def compiled(call, target):
    """Specialised on its arguments as a real launch would be."""
    kernel, backend = call.function, make_backend(target)
    named = {name: value for name, value in call.named.items() if name not in ("grid", "warmup")}
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*call.arguments, **named)
    options, signature, constants, attributes = kernel._pack_args(backend, named, *bound)
    return triton.compile(ASTSource(kernel, signature, constants, attributes), target, options.__dict__)


if __name__ == "__main__":
    for capability, (dtype, models) in CARDS.items():
        for call in (call for settings in models for call in launches(settings, dtype)):
            binary = compiled(call, GPUTarget("cuda", capability, 32))
            print(json.dumps([capability, binary.name, len(binary.asm["cubin"]), binary.metadata.shared]))
