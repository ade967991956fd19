"""The GPU step. Without a card it runs under Triton's interpreter, and a tape stands in for a CUDA graph."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
import transformers

from benchmarks.support.engines import Driver
from benchmarks.support.models import write_tiny
from benchmarks.support.tapes import KERNELS, Tape, recording
from modules.hub.locating import locate
from modules.loaders.batch import BLOCK_SIZE, Batch, Feed
from modules.loaders.building import strategies
from modules.loaders.contract import CacheSize
from modules.loaders.planning.devices import has_cuda
from modules.loaders.precision import HALF
from modules.loaders.torch_common.description import describe
from modules.loaders.torch_common.forward import ModuleForward
from modules.loaders.torch_common.paged_kv import PagedKv
from modules.loaders.torch_common.trial import Trial
from modules.loaders.triton import attention_kernels, graphs, layer_kernels
from modules.loaders.triton.attention import TritonAttention
from modules.loaders.triton.dense import DenseForward
from modules.loaders.triton.inputs import Shape
from modules.loaders.triton.loader import GpuLoader
from modules.models.config_json import spec_from_config
from tests.support.families import CASES, long_rope
from tests.support.servers import MODEL, ROOT
from tests.support.steering import assert_steers

pytestmark = pytest.mark.slow

DEVICE = torch.device("cuda" if has_cuda() else "cpu")
CAPTURE = graphs.CudaCapture(DEVICE) if has_cuda() else Tape
FEW = ((2, 3, 4), (1, 2, 2))  # the interpreter takes milliseconds for each token of each kernel
DENSE = {name: changes for name, changes in CASES.items() if not re.search("experts|linear_attention", str(changes))}


def random(*shape):
    return torch.randn(*shape).to(DEVICE, torch.float16)


def plain_attention(query, keys, values, scale, window, cap):
    """The queries are the last tokens. All are [tokens, heads, size]."""
    keys, values = (each.float().repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", query.float(), keys) * scale
    scores = torch.tanh(scores / cap) * cap if cap else scores
    distance = (torch.arange(len(keys))[-len(query) :, None] - torch.arange(len(keys))).to(DEVICE)
    scores = scores.masked_fill((distance < 0) | (distance >= (window or len(keys))), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)


@pytest.mark.parametrize(
    ("heads", "key_heads", "sizes", "window", "cap", "is_old_card"),
    [
        (4, 2, (32, 32), None, None, False),
        (3, 1, (48, 24), 70, 2.0, False),
        (1, 1, (256, 256), 64, None, False),
        (2, 1, (16, 16), 5, None, True),
    ],
)
@pytest.mark.parametrize("counts", [(1, 1, 1, 1), (1, 16, 3, 2), (70, 1, 17, 2)], ids=["decoding", "drafts", "prompts"])
def test_attention(heads, key_heads, sizes, window, cap, is_old_card, counts):
    """Two sequences share a block, tables are out of order, and feeds begin, end and cross at blocks' edges."""
    torch.manual_seed(0)
    places = [(128, [5, 1, 7, 2]), (127, [5, 3, 8]), (0, [6]), (62, [4])]
    feeds = [Feed([0] * count, start, 0, table) for count, (start, table) in zip(counts, places, strict=True)]
    whole = [[random(feed.end, key_heads, size) for size in sizes] for feed in feeds]
    for first, second in zip(*whole[:2], strict=True):
        second[:BLOCK_SIZE] = first[:BLOCK_SIZE]
    kv = PagedKv(9)
    kv.reach(8)
    for stored in kv.stored_like(0, *(each.transpose(0, 1) for each in whole[0])):
        stored.fill_(torch.nan)
    for feed, own in zip(feeds, whole, strict=True):
        slots = torch.tensor(Batch([Feed([0] * feed.start, 0, 0, feed.blocks)]).slot_mapping)
        kv.write(0, slots, *(each[: feed.start].transpose(0, 1) for each in own))
    exact = Shape.of(feeds)
    shape = Shape(exact.tokens + 3, exact.feeds + 1, exact.longest_feed, exact.table_width + 1)
    query = random(heads, shape.tokens, sizes[0]).transpose(0, 1)  # as transformers hands it over
    new = [
        torch.cat([*(own[n][feed.start :] for feed, own in zip(feeds, whole, strict=True)), random(3, key_heads, size)])
        for n, size in enumerate(sizes)
    ]
    attention = TritonAttention(kv, shape, torch.from_numpy(shape.placed(feeds)).to(DEVICE), is_old_card)
    out = attention(0, query, *new, 0.3, window, cap)
    for span, own in zip(Batch(feeds).spans, whole, strict=True):
        expected = plain_attention(query[span], *own, 0.3, window, cap)
        torch.testing.assert_close(out[span].float(), expected, atol=4e-3, rtol=0)
    written = sum(feed.end for feed in feeds) - BLOCK_SIZE
    assert all((~stored.isnan()).all(2).sum() == written * key_heads for stored in kv.stored(0))  # and no padding


def rms_norm(rows, weights):
    return torch.nn.functional.rms_norm(rows.float(), weights.shape, weights.float() + 1, 1e-5)


def test_the_layer_kernels():
    torch.manual_seed(0)
    hidden, addition, first, second = random(3, 96), random(3, 96), random(96), random(96)
    total, out = hidden + 0.5 * rms_norm(addition, first), torch.empty_like(hidden)
    layer_kernels.add_rms_norm[(3,)](hidden, addition, first, 0.5, second, 1e-5, out, 96, 1.0)
    pairs = [(hidden, total), (out, rms_norm(total, second))]

    gate, up = random(3, 80).chunk(2, 1)
    for is_gelu, function in enumerate((torch.nn.SiLU(), torch.nn.GELU("tanh"))):
        pairs.append((out := gate.new_empty(3, 40), function(gate.float()) * up))
        layer_kernels.gated_activation[3, 2](gate, up, 80, out, 40, is_gelu, 32)

    sources, weights, angles = random(2, 4, 24).split([3, 1], 1), random(2, 24), random(9, 8).float()
    outs, positions = [each.new_empty(each.shape) for each in sources], torch.tensor([7, 2], device=DEVICE)
    table = torch.hstack([angles.cos(), angles.sin()])
    layer_kernels.rope[(2,)](sources[0], 96, sources[1], 96, *weights, 1e-5, positions, table, *outs, 3, 1, 24, 8, 1.0)
    for source, own, out in zip(sources, weights, outs, strict=True):
        low, high, rest = rms_norm(source, own).split(8, 2)
        turned = torch.complex(low, high) * torch.exp(1j * angles[positions, None])
        pairs.append((out, torch.cat([turned.real, turned.imag, rest], 2)))
    for result, expected in pairs:
        torch.testing.assert_close(result.float(), expected.float(), atol=4e-3, rtol=2e-3)


def opened(folder, context_size=128, **arguments):
    module = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float16, device_map=DEVICE, attn_implementation="eager", use_kernels=False, **arguments
    )
    info = describe(folder, module.config, folder.name, "half precision", context_size)
    return module, info, spec_from_config(json.loads((folder / "config.json").read_text()))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny(
        tmp_path_factory.mktemp("tiny"), "llama", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1
    )


@pytest.mark.parametrize("is_dense", [True, False])
def test_control_vectors_pass_the_graphs_by(tmp_path, is_dense):
    folder = write_tiny(tmp_path, "llama", num_attention_heads=2, num_key_value_heads=1)
    module, info, spec = opened(folder, 64)
    trial = Trial(module, info, HALF.tolerance, FEW)
    loader = GpuLoader(module, info, DenseForward(module, spec, 64) if is_dense else ModuleForward(module))
    if is_dense:
        loader.use_graphs(CAPTURE, trial, (16,))
    assert_steers(loader, opened(folder, 64)[0], [5, 6, 7, 8, 9], 0.02)
    assert loader.info.method.endswith("graphs") == is_dense


@pytest.mark.parametrize("family", [*DENSE, "longrope", "nf4"])
def test_a_dense_family_from_a_graph(tmp_path, family):
    changes = long_rope() if family == "longrope" else DENSE.get(family, {})
    changes = changes | {"sliding_window": 2} if "sliding_window" in changes else changes
    write_tiny(tmp_path, {"longrope": "phi3", "nf4": "llama"}.get(family, family), **changes)
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    module, info, spec = opened(
        tmp_path, 320 if family == "longrope" else 64, **{"quantization_config": nf4} if family == "nf4" else {}
    )
    trial = Trial(module, info, 0.02 if family == "nf4" else HALF.tolerance, FEW, family == "longrope")
    loader = GpuLoader(module, info, DenseForward(module, spec, info.context_size))
    loader.use_graphs(CAPTURE, trial, (2,))
    loader.allocate(CacheSize(2))
    # The limit follows the noise, and bitsandbytes computes in bfloat16 on a processor that has it.
    assert loader.graphs_deviation <= min(trial.limit, 0.02) and (family == "nf4" or trial.limit <= 0.02)


@pytest.mark.parametrize("family", ["gemma2", "mixtral", "gpt2"])
def test_paged_attention_in_transformers_modules(tmp_path, family):
    changes = CASES[family] | {"sliding_window": 2} if family == "gemma2" else {}
    module, info, _ = opened(write_tiny(tmp_path, family, **changes))
    trial = Trial(module, info, HALF.tolerance, FEW)
    assert trial.difference(GpuLoader(module, info, ModuleForward(module))) is None and trial.limit < 0.1


def test_the_real_model_through_the_engine():
    """Two replies in a batch, one of them with drafts."""
    module, info, spec = opened(locate(MODEL), 64)
    prompts = [info.vocabulary.encode_prompt(text) for text in ("The capital of France is", "a a a")]
    expected = [
        module.generate(torch.tensor([prompt], device=DEVICE), do_sample=False, max_new_tokens=count)[0, -count:]
        for prompt, count in zip(prompts, (1, 3), strict=True)
    ]
    loader = GpuLoader(module, info, DenseForward(module, spec, info.context_size))
    loader.use_graphs(CAPTURE, Trial(module, info, HALF.tolerance, ((1, 2), (1, 1))), (1, 2))
    driver = Driver(loader, cache_megabytes=0)
    assert loader.info.method.endswith("CUDA graphs")
    paris = driver.submit(prompts[0], do_sample=False, max_tokens=1)
    letters = driver.submit(prompts[1], do_sample=False, max_tokens=3, speculate="gs-jacobi", speculate_block=2)
    driver.finish()
    assert [paris.tokens, letters.tokens] == [each.tolist() for each in expected]
    assert info.vocabulary.token_bytes[paris.tokens[0]] == b" Paris" and letters.last.drafted_tokens > 0


def test_a_step_to_be_captured_has_fixed_shapes(tiny):
    module, info, spec = opened(tiny)
    loader, shape = GpuLoader(module, info, DenseForward(module, spec, 128)), Shape(4, 4, 4, 2)
    loader._kv.reach(3)
    outlines = []
    for feeds in ([], [Feed([1], 0, 1, [0])], [Feed([1, 2], 63, 2, [2, 1]), Feed([3], 70, 1, [0, 3])]):
        array = torch.from_numpy(shape.placed(feeds)).to(DEVICE)
        with torch.inference_mode():
            outlines.append([call.outline() for call in Tape(lambda a=array: loader._step(shape, a)).calls])
    assert outlines[0] == outlines[1] == outlines[2] and {call[0] for call in outlines[0]} >= set(KERNELS)


@pytest.mark.parametrize("read", [lambda x: x.item(), lambda x: x[x > 0], lambda x: x[[0]], lambda x: x.cpu(), bool])
def test_the_tape_notices_a_read_by_the_host(read):
    values = torch.ones(1)
    with pytest.raises(AssertionError, match="in a captured step"):
        Tape(lambda: read(values))


def test_decoding_over_a_blocks_edge_launches_little(tiny):
    module, info, spec = opened(tiny)
    tokens, moments = list(range(100, 167)), []
    with torch.inference_mode():
        expected = module(torch.tensor([tokens], device=DEVICE)).logits[0].float().cpu().numpy()
    loader = GpuLoader(module, info, DenseForward(module, spec, 128))
    loader.use_graphs(CAPTURE, Trial(module, info, HALF.tolerance, FEW), (1, 4))
    loader.allocate(CacheSize(4))
    quick = strategies.PackedLoader(module, info, ModuleForward(module))
    quick._kv, quick._max_in_place = loader._kv, 0
    quick.forward(Batch([Feed(tokens[:62], 0, 0, [3])]))
    for at in (62, 63, 64, 65, 63):  # the last goes back, so what was prepared is wrong
        with recording() as calls:
            feed = Feed(tokens[at : at + 1], at, 1, [3, 1][: at // BLOCK_SIZE + 1])
            logits = loader.forward_while(Batch([feed]), lambda: moments.append(1))
        assert len(calls) + 1 < 20 and (logits - expected[at]).std() < 0.01 * expected[at].std()
    assert len(moments) == 5


@pytest.mark.parametrize(
    ("broken", "method"),
    [
        (None, "fused layers with Triton's attention, CUDA graphs"),
        ("graphs", "fused layers with Triton's attention"),
        (layer_kernels.rope, "transformers' modules with Triton's attention, CUDA graphs"),
        (attention_kernels.paged_attention, "fused layers with torch's attention"),
        ("triton", "transformers' modules in a packed batch"),
    ],
)
def test_each_part_falls_back_alone(tiny, monkeypatch, caplog, broken, method):
    monkeypatch.setattr(strategies, "LONG", FEW)
    monkeypatch.setattr(graphs, "CudaCapture", lambda _: (lambda _: lambda: None) if broken == "graphs" else CAPTURE)
    if broken == "triton":
        monkeypatch.setitem(sys.modules, "modules.loaders.triton.dense", None)
    elif broken in KERNELS:
        monkeypatch.setattr(type(broken), "run", _without(broken))
    module, info, spec = opened(tiny)
    if "torch's" in method or broken == "triton":
        module.float()  # on a CPU that attention takes nothing else
    loader = strategies.gpu_loader(module, info, HALF.tolerance, spec)
    loader.allocate(CacheSize(4))
    assert loader.info.method == f"half precision, {method}"
    assert ("Not using" in caplog.text) == (broken is not None)


def _without(kernel):
    """It writes zeros."""
    run = type(kernel).run

    def launch(own, *arguments, **named):
        run(own, *arguments, **named)
        if own is kernel:
            arguments[kernel.arg_names.index("out" if "out" in kernel.arg_names else "query_out")].zero_()

    return launch


def test_the_limit_follows_the_noise_of_the_precision():
    """In bf16 a correct GPT-2 is far from itself, yet a wrong position is further."""
    folder, limits = locate("distilbert/distilgpt2"), []
    for dtype in (torch.float16, torch.bfloat16):
        module, info, _ = opened(folder)
        trial = Trial(module.to(dtype), info, HALF.tolerance)
        forward = ModuleForward(module)
        right, wrong = (
            strategies.PackedLoader(
                module, info, lambda tokens, positions, *rest, f=forward, n=n: f(tokens, positions * n, *rest)
            )
            for n in (1, 0)
        )
        right._max_in_place = wrong._max_in_place = 0  # as on a GPU
        assert trial.difference(right) is None and "differ by" in trial.difference(wrong)
        limits.append(trial.limit)
    assert limits[0] < 0.05 < limits[1]


def test_every_kernel_compiles_for_three_generations_of_cards():
    command = [sys.executable, "-m", "tests.support.gpu_compiling"]
    output = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"})
    rows = [json.loads(line) for line in output.splitlines()]
    shared_memory = {75: 64 << 10, 80: 99 << 10, 90: 99 << 10}  # the least among the cards that run such code
    assert {(card, name) for card, name, _, _ in rows} == {(c, k.fn.__name__) for c in shared_memory for k in KERNELS}
    assert all(size > 0 and shared <= shared_memory[card] for card, _, size, shared in rows)


def test_the_benchmarks_check_needs_none_of_tillers_other_packages():
    absent = ["accelerate", "psutil", "pydantic", "platformdirs", "llguidance", "gguf", "gradio", "fastapi"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); from benchmarks.gpu import main; main()"
    output = subprocess.check_output([sys.executable, "-c", code, "--interpret", "--layers", "1"], cwd=ROOT, text=True)
    assert output.count("passed") == 3
