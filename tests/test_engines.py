"""Every engine gives the logits of a full pass. With a GPU, that is through CUDA graphs."""

import copy
import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import DEVICE
from transformers import AutoConfig, AutoModelForCausalLM

from bragi import MetricGenerator, scan
from bragi.engines import replay
from bragi.engines.cached import CachedEngine
from bragi.engines.choice import open_engine
from bragi.engines.families import FAMILIES, Trait, has_plain_attention
from bragi.engines.replay import ReplayEngine, replay_key
from bragi.engines.shared import SharedEngine

ATOL = 3e-4 if DEVICE == "cuda" else 2e-4
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


def small_model(family, **more):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "vocab_size": 64,
    }
    grouped = (
        {} if family in ("gpt2", "gpt_neox", "opt", "bloom", "mamba") else {"num_key_value_heads": 2, "head_dim": 8}
    )
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.3}
    sizes = {name: size for name, size in sizes.items() if (name, family) != ("intermediate_size", "mamba")}
    return (
        AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | grouped | ids | more)).to(DEVICE).eval()
    )


def replaying(model, prompt, room, compile=False):
    return ReplayEngine(model, prompt, room, 1, replay_key(model), compile)


def sharing(model, prompt, room):
    return SharedEngine(model, prompt, room)


def walk(engine, prompt):
    """Fork, drop and go back. Yields logits, each with the text that they should follow."""
    draw = random.Random(0)
    for opening in ([], [7, 8, 9], [7, 10]):
        yield from zip(engine.start(5, opening), ([*prompt, *opening[:end]] for end in range(4)), strict=False)
        rows = [[*prompt, *opening]]
        for size, count in [(3, 1), (5, 1), (2, 3), (4, 1), (1, 1)][: 5 if opening else 2]:
            sources = draw.choices(range(len(rows)), k=size)
            tokens = [draw.choices(range(3, 64), k=count) for _ in sources]
            rows = [rows[source] + more for source, more in zip(sources, tokens)]
            logits = engine.step(sources, tokens)
            assert logits.shape[:2] == (size, count) and logits.dtype == torch.float32
            for row, found in zip(rows, logits):
                yield from zip(found, (row[: len(row) - left] for left in reversed(range(count))))


@torch.no_grad()
def assert_steps_as_a_full_pass(model, engine, prompt, atol=ATOL):
    by_length = {}
    for logits, text in list(walk(engine, prompt)):  # held to the end, since later calls must leave them alone
        by_length.setdefault(len(text), []).append((logits, text))
    for logits, texts in (zip(*pairs) for pairs in by_length.values()):
        expected = model(input_ids=torch.tensor(texts, device=DEVICE), use_cache=False).logits[:, -1].float()
        torch.testing.assert_close(torch.stack(logits).to(expected), expected, atol=atol, rtol=0)


def assert_chosen_engine_is_right(model, kind, prompt=(3, 4, 5), atol=ATOL):
    with open_engine(model, prompt, 2, 5) as engine:
        assert isinstance(engine, kind)
        assert_steps_as_a_full_pass(model, engine, prompt, atol)


@pytest.mark.parametrize("kind", [sharing, replaying])
@pytest.mark.parametrize("family", [name for name, known in FAMILIES.items() if Trait.FIXED_STEP in known])
def test_plain_families(family, kind):
    model = small_model(family, **({"sliding_window": None} if family == "mistral" else {}))
    prompt = random.Random(0).choices(range(3, 64), k=125)  # so that a batch of 128 is outgrown
    assert has_plain_attention(model) and replay_key(model)
    assert_steps_as_a_full_pass(model, kind(model, prompt, 2), prompt)


@pytest.mark.parametrize(
    ("family", "more"),
    [("mistral", {"sliding_window": 4}), ("gemma2", {"sliding_window": 4}), ("bloom", {}), ("mamba", {})],
)
def test_other_families(family, more):
    model = small_model(family, **more)
    assert not has_plain_attention(model) and not replay_key(model)
    assert_chosen_engine_is_right(model, CachedEngine)


@pytest.mark.parametrize("kind", [sharing, replaying])
@pytest.mark.parametrize(("dtype", "atol"), [(torch.float32, ATOL), (torch.bfloat16, 0.03), (torch.float16, 0.005)])
def test_wide_layers_in_each_precision(kind, dtype, atol):
    model = small_model("llama", hidden_size=512, intermediate_size=512, initializer_range=0.02).to(dtype)
    assert_steps_as_a_full_pass(model, kind(model, [3, 4, 5], 2), [3, 4, 5], atol)


def test_a_window_shorter_than_the_batch():
    model = small_model("gpt2", n_positions=13, num_key_value_heads=1)  # which GPT-2 ignores
    assert_steps_as_a_full_pass(model, replaying(model, [3, 4, 5], 6), [3, 4, 5])


def test_a_compiled_step():
    model = small_model("llama")
    with torch.compiler.set_stance(force_backend=None if DEVICE == "cuda" else "aot_eager"):
        assert_steps_as_a_full_pass(model, replaying(model, [3, 4, 5], 2, compile=True), [3, 4, 5])


def test_a_model_that_its_owner_compiled():
    model = small_model("llama")
    model.model.compile(backend="eager")
    assert_chosen_engine_is_right(model, CachedEngine)


def test_a_kept_batch_follows_the_model_and_goes_with_it():
    model = small_model("llama")
    model.get_compiled_call(None)  # as `generate` does with a static cache

    def batch_used():
        assert_steps_as_a_full_pass(model, engine := replaying(model, [3, 4, 5], 2), [3, 4, 5])
        engine.close()
        return replay._SHELVES[model][-1][2]

    first = batch_used()
    first.cache.data.fill_(torch.nan)
    model.lm_head.weight.data.mul_(2)
    assert batch_used() is first
    model.lm_head.weight.data = -model.lm_head.weight.data
    assert (last := weakref.ref(batch_used()))() is not first
    model.double().float()
    assert last() is None
    last, model = weakref.ref(batch_used()), None
    gc.collect()
    assert last() is None


@pytest.mark.parametrize("kind", [sharing, replaying])
@torch.no_grad()
def test_a_long_prompt_and_a_long_opening(kind):
    model, text = small_model("qwen3"), random.Random(0).choices(range(3, 64), k=600)
    engine, expected = kind(model, text[:300], 2), model(torch.tensor([text], device=DEVICE)).logits[0]
    torch.testing.assert_close(engine.start(2, text[300:-1]), expected[299:-1], atol=ATOL, rtol=0)
    torch.testing.assert_close(engine.step([0], [text[-1:]])[0], expected[-1:], atol=ATOL, rtol=0)


def test_going_back_reads_only_what_is_new_and_a_run_is_one_pass():
    model, read = small_model("llama"), []
    model.model.embed_tokens.register_forward_hook(lambda module, given, _: read.append(given[0].tolist()))
    with open_engine(model, [3, 4, 5], 9, 2) as engine:
        for opening in ([6, 7], [6, 8, 9], [6], []):
            engine.start(2, opening)
        engine.step([0, 0], [[10, 11], [12, 13]])
    assert read == [[[3, 4, 5]], [[6, 7]], [[8, 9]], [[10, 11], [12, 13]]]


def test_rows_that_would_not_fit_share_their_prompt():
    model = small_model("llama")
    with open_engine(model, [3], 2, rows=2, compile=True) as engine:
        assert isinstance(engine, ReplayEngine)
    with pytest.warns(match="no effect"), open_engine(model, [3], 2, rows=10**7, compile=True) as engine:
        assert isinstance(engine, SharedEngine)


def test_what_a_replay_would_miss_is_not_replayed():
    model = small_model("llama")
    with model.model.norm.register_forward_pre_hook(lambda *_: None):
        assert replay_key(model) is None
    with torch.autocast(DEVICE):
        assert replay_key(model) is None
    assert replay_key(model)
    model.lm_head = type("Adapted", (torch.nn.Linear,), {})(32, 64).to(DEVICE)
    assert replay_key(model) is None
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    assert replay_key(small_model("llama", rope_parameters=rope)) is None
    assert replay_key(small_model("gemma", use_bidirectional_attention=True)) is None


def test_a_device_map_with_offloading(llama, llama_folder, tmp_path):
    places = {"model": "cpu", "lm_head": "disk"}
    g = MetricGenerator.from_pretrained(llama_folder, device_map=places, offload_folder=tmp_path)
    with open_engine(g.model, [3, 4, 5], 2, 5) as engine:
        assert_steps_as_a_full_pass(llama.model, engine, [3, 4, 5])
    assert scan(g.compose("rain", [3])[0].text).syllables == [3]


@needs_cuda
def test_a_gpu_writes_the_poems_of_a_cpu(merging):
    on_cpu = MetricGenerator(copy.deepcopy(merging.model), merging.tokenizer, "cpu")
    poems = [[poem.text for poem in g.compose("rain", "limerick", n=3, particles=4)] for g in (merging, on_cpu)]
    assert poems[0] == poems[1] and replay._SHELVES[merging.model]


@needs_cuda
@pytest.mark.parametrize("bias", [False, True])
def test_a_graph_survives_the_freeing_of_cublas_workspaces(bias):
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "initializer_range": 0.01}
    engine = replaying(small_model("llama", mlp_bias=bias, **sizes).bfloat16(), [3, 4, 5], 2)
    engine.start(1)
    before = engine.step([0], [[6]]).clone()
    torch._C._cuda_clearCublasWorkspaces()  # as torch.compile does
    torch.cuda.empty_cache()
    others = [torch.ones(2**size, dtype=torch.uint8, device=DEVICE) for size in (20, 22, 25) for _ in range(8)]
    engine.start(1)
    assert torch.equal(engine.step([0], [[6]]), before) and all((other == 1).all() for other in others)


@needs_cuda
def test_one_thread_samples_while_another_records(merging):
    with ThreadPoolExecutor(1) as pool:
        recording = pool.submit(lambda: [merging.compose("rain", [2], particles=size) for size in range(1, 12)])
        while not recording.done():
            assert scan(merging("so", form=[3], do_sample=True)).syllables == [3]
    assert len(recording.result()) == 11
