"""Holds a loader's control vectors and states to those of transformers' plain pass."""

import numpy as np
import torch

from benchmarks.support.engines import Feeder
from modules.engine.sequence import Chunk
from modules.loaders.batch import ControlVector
from modules.loaders.torch_common.hidden_state_hook import decoder_layers


def steered_pass(reference, tokens, control):
    """Logits, and the states after each layer."""
    states = []

    def hook(_layer, _inputs, output):
        hidden = (output if isinstance(output, torch.Tensor) else output[0])[0]
        if control:
            hidden[control.start :] += torch.tensor(control.directions[len(states)], device=hidden.device)
        states.append(hidden.float().cpu().numpy().copy())

    hooks = [layer.register_forward_hook(hook) for layer in decoder_layers(reference)]
    with torch.inference_mode():
        logits = reference(input_ids=torch.tensor([tokens], device=reference.device), use_cache=False).logits[0]
    for each in hooks:
        each.remove()
    return logits.float().cpu().numpy(), np.stack(states, 1)


def assert_steers(loader, reference, tokens, tolerance, first_layer=0):
    """Steering begins inside a chunk, beside a sequence that has none."""
    plain, states = steered_pass(reference, tokens, None)
    noise = np.random.default_rng(0).standard_normal(loader.hidden_states_shape)
    noise[:first_layer] = 0
    spread = np.median(np.abs(states[1:]), axis=(0, 2))[:, None]
    control, count = ControlVector.of((noise * spread).astype(np.float32), len(tokens) - 3), len(tokens)
    steered, states = steered_pass(reference, tokens, control)
    feeder, found = Feeder(loader, megabytes=0), np.zeros((4, *loader.hidden_states_shape), np.float32)
    first, second = feeder.start(tokens), feeder.start(tokens)
    second.control = control
    feeder.feed((second, 1, 0))
    assert feeder.cache.reserve(first, count) and feeder.cache.reserve(second, count)
    logits = feeder.cache.forward([Chunk(first, tokens, 4), Chunk(second, tokens[1:], 4, found)])
    assert (steered[-1] - plain[-1]).std() > 2 * tolerance * plain[-1].std()
    for result, expected in ((logits[:4], plain[-4:]), (logits[4:], steered[-4:]), (found[:, :-1], states[-4:, :-1])):
        assert (result - expected).std() <= tolerance * expected.std()
