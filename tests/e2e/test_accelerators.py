"""What a GPU or a TPU runs, emulated on the CPU and compared with the CPU's own path, or only lowered."""

import re
from dataclasses import replace
from functools import cache

import jax
import numpy as np
import pytest
import tiny
from steps import emulated, step_program, trainer_for

import blockzoo
from blockzoo.generation.engine.programs import decode
from blockzoo.generation.generator import GenerationSetup
from blockzoo.layers.scan_group import ScanGroup
from blockzoo.ops.backend import CPU, GPU, TPU
from blockzoo.options.generation import GENERATION_GROUPS
from blockzoo.options.keywords import Keywords
from blockzoo.training.step.trainer import Trainer

DEPTH = 6


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    root = tmp_path_factory.mktemp("deep")
    alternating = {"gpt-oss": {"layer_types": ["sliding_attention", "full_attention"] * (DEPTH // 2)}}
    sizes = {"by_transformers": False, "num_hidden_layers": DEPTH}
    return cache(lambda case: tiny.write(root / case, case, **sizes, **alternating.get(case, {})))


def assert_close(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4, rtol=0), found, expected)


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [("aa", None), ("aaaa", (0, 1, 4)), ("abbbb", (1, 1, 4)), ("abababa", (0, 2, 3)), ("aaab" * 3 + "aa", (0, 4, 3))],
)
def test_the_repeat_that_saves_most_is_found(kinds, expected):
    assert ScanGroup.find(kinds) == expected


@pytest.mark.parametrize(("case", "backend"), [("deepseek", GPU), ("gpt-oss", TPU)], ids=["gpu", "tpu"])
def test_a_step_gives_the_gradients_and_the_state_of_the_cpu(deep, case, backend):
    def after_a_step(backend):
        model = blockzoo.to_block_diffusion(blockzoo.load(deep(case))).with_backend(backend)
        batch = next(blockzoo.batches(model, tiny.CHATS * 20, batch_size=2, row_length=70))
        trainer = trainer_for(model, (2, 70), max_grad_norm=1e9, router_bias_rate=0.1, balance_loss_weight=0.5)
        result = trainer.step(batch, 0.0)
        assert bool(trainer._program.scan_group) == backend.scans_layers
        return result.loss, {name: x * (10 if ".mu." in name else 1) for name, x in trainer.arrays().items()}

    assert_close(after_a_step(replace(emulated(backend), remat=case == "deepseek")), after_a_step(CPU))


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "joint", "weight_decay": 0.5},
        {"objective": "block_draft", "lora_rank": 4},
        {"objective": "block_draft", "head_type": "dflash"},
    ],
    ids=["joint", "adapter", "dflash"],
)
def test_a_run_with_scanned_layers_evaluates_saves_and_resumes_without(deep, options, tmp_path, monkeypatch):
    def run(name, steps, backend):
        monkeypatch.setattr("blockzoo.training.setup.choose_backend", lambda: backend)
        sizes = {"max_steps": steps, "batch_size": 1, "warmup_steps": 9, "learning_rate": 0.01}
        result = blockzoo.train(deep("llama"), tiny.CHATS, tmp_path / name, eval_data=tiny.CHATS, **sizes, **options)
        return [line["loss"] for line in result.metrics], result.eval_loss

    run("moved", 2, replace(CPU, scans_layers=True))
    assert_close(run("moved", 3, CPU), run("plain", 3, CPU))


def test_stacking_holds_no_array_twice(deep):
    model = blockzoo.load(deep("llama")).with_backend(replace(CPU, scans_layers=True))
    trainer = trainer_for(model, (1, 8))
    in_layers = [array for name, array in trainer.arrays().items() if ".layers." in name]
    trainer._arrange(stacked=True)
    assert in_layers and all(array.is_deleted() for array in in_layers)


@pytest.mark.parametrize("case", ["gemma3", "deepseek"])
def test_a_prompt_is_read_by_the_fused_kernel(checkpoint, case):
    model, prompts = blockzoo.load(checkpoint(case)), [tiny.token_ids(1, 150)[0].tolist(), [5]]
    backend = replace(emulated(GPU), prefill_slots=256)
    found, expected = (blockzoo.generate(x, prompts, max_new_tokens=5) for x in (model.with_backend(backend), model))
    assert [answer.token_ids for answer in found] == [answer.token_ids for answer in expected]
    assert backend.prefills_by_rows(128, 16) and not backend.prefills_by_rows(16, 16)


def lowered(folder, backend, platform, **options):
    model = blockzoo.to_block_diffusion(blockzoo.load(folder)).with_backend(backend)
    with jax.default_matmul_precision(None):  # the tests' own default would hide a product that has none
        return step_program(model, (2, 640), micro_batch_size=1, **options).lower(platform).as_text()


def loops_of_unknown_length(text):
    bound, test = r"(%\w+) = stablehlo.constant .*", r"(%\w+) = stablehlo.compare +LT, %iterArg\w*, \1,.*"
    counted = rf"cond \{{\s+{bound}\s+{test}\s+stablehlo.return \2"
    return text.count("stablehlo.while") - len(re.findall(counted, text))


@pytest.mark.parametrize(("backend", "platform"), [(GPU, "cuda"), (TPU, "tpu")])
def test_a_step_waits_only_in_the_scoring_head_and_rounds_no_float32(deep, backend, platform):
    text = lowered(deep("deepseek"), backend, platform)
    assert loops_of_unknown_length(text) == 1 and "stablehlo.case" not in text
    products = re.findall(r"(?:stablehlo.dot_general|chlo.ragged_dot).*", text)
    assert products and not [product for product in products if "HIGHEST" not in product]


def test_a_layer_keeps_only_its_products_for_the_backward_pass(deep):
    def working_bytes(**changes):
        backend = replace(GPU, attention_kernel="xla", compute_dtype="bfloat16", **changes)
        model = blockzoo.load(deep("llama")).with_backend(backend)
        return step_program(model, (64, 8)).compile().memory_analysis().temp_size_in_bytes

    assert working_bytes() < 0.6 * working_bytes(keeps_products_only=False)


@pytest.fixture
def run_ahead(llama, tmp_path, monkeypatch):
    """Train with this many steps ahead. It gives the result, and the order in which steps began and were reported."""

    def run(name, ahead, on_step=None, **options):
        events, step = [], Trainer.step
        with monkeypatch.context() as patch:
            patch.setattr("blockzoo.training.setup.choose_backend", lambda: replace(CPU, steps_ahead=ahead))
            patch.setattr(Trainer, "step", lambda *inputs: events.append("begin") or step(*inputs))
            on_step = on_step or (lambda metrics, _: events.append(metrics["step"]))
            sizes = {"max_steps": 5, "batch_size": 1, "eval_data": tiny.CHATS, "on_step": on_step}
            result = blockzoo.train(llama, tiny.CHATS, tmp_path / name, **sizes, **options)
        return [line | {"tokens_per_second": None} for line in result.metrics], events

    return run


def test_a_step_begins_before_the_last_loss_is_read(run_ahead):
    found, events = run_ahead("ahead", 1, eval_every=3)
    assert events == ["begin", "begin", 1, "begin", 2, 3, "begin", "begin", 4, 5]
    assert found == run_ahead("plain", 0, eval_every=3)[0]


def test_a_run_that_stops_saves_the_step_that_was_ahead(run_ahead):
    with pytest.raises(ZeroDivisionError):
        run_ahead("stopped", 1, on_step=lambda metrics, _: 1 / (metrics["step"] - 2))
    found, events = run_ahead("stopped", 1)
    assert events == ["begin", "begin", 4, 5] and found == run_ahead("plain", 0)[0]


def test_a_step_that_diverged_while_ahead_is_not_saved(run_ahead, tmp_path):
    with pytest.raises(blockzoo.BlockzooError, match="not finite at step 2"):
        run_ahead("diverged", 1, learning_rate=1e30, warmup_steps=0, save_every=2)
    assert not (tmp_path / "diverged" / "state" / "2").exists()


def decoded_on(backend, model, prompts, **options):
    """The answers' tokens and passes, and the runner that wrote them."""
    setup = GenerationSetup(model, Keywords(options, *GENERATION_GROUPS))
    generator = setup.generator(model.with_backend(backend))
    answers = generator.answer(setup.requests.build(prompt, number) for number, prompt in enumerate(prompts))
    return [answer.token_ids for answer in answers], generator.runner


def steps_of(runner):
    (program,) = (program for (function, _), program in runner.compiler.programs.items() if function is decode)
    return program.compiled.result()


@pytest.mark.parametrize("way", ["plain", "separate", "tail", "fused", "tree", "blocks"])
def test_greedy_decoding_has_no_branch_and_gives_the_tokens_of_the_cpu(llama, way, tmp_path):
    if way == "blocks":
        model, options = (
            blockzoo.to_block_diffusion(blockzoo.load(llama), contract=tiny.SAME_POSITION),
            {"threshold": 0.02},
        )
    else:
        drafting = {"format": 1, "slots": 2, "mask_token_id": 3}
        model, options = blockzoo.load(tiny.edited(llama, tmp_path / "joint", self_draft=drafting)), {"schedule": way}
    inputs, options = (model, [[5, 6, 7], [8] * 21]), options | {"max_new_tokens": 11}
    found, runner = decoded_on(
        replace(emulated(GPU), attention_kernel="xla", prefill_chunk=16, prefill_slots=32), *inputs, **options
    )
    assert found == decoded_on(CPU, *inputs, **options)[0]
    text = steps_of(runner).as_text()
    unknown = [line for line in text.splitlines() if " while(" in line and "known_trip_count" not in line]
    assert len(unknown) == 1 and " conditional(" not in text  # the loop over steps


@pytest.mark.parametrize("options", [{"temperature": 0.9, "top_k": 9}, {"repetition_penalty": 1.7}])
def test_a_program_without_the_unused_stages_samples_as_the_cpus_does(llama, options):
    inputs, options = (blockzoo.load(llama), [[5, 6, 7], [8] * 21]), options | {"max_new_tokens": 11}
    found, _ = decoded_on(replace(emulated(GPU), prefill_chunk=16, prefill_slots=32), *inputs, **options)
    assert found == decoded_on(CPU, *inputs, **options)[0]


def test_what_a_step_sends_to_the_host_does_not_grow_with_the_cache(llama):
    def sent(length):
        _, runner = decoded_on(CPU, blockzoo.load(llama), [[5] * length], max_new_tokens=2)
        return runner.sizes.capacity, sum(x.size for x in jax.tree.leaves(steps_of(runner).out_info[1]))

    (capacity, short), (more, long) = sent(3), sent(200)
    assert capacity < more and short == long


def test_a_scanned_step_does_not_grow_with_depth(deep, tmp_path):
    deeper = tiny.write(tmp_path / "deeper", "llama", by_transformers=False, num_hidden_layers=5 * DEPTH)
    texts = [lowered(folder, replace(GPU, attention_kernel="xla"), "cuda") for folder in (deep("llama"), deeper)]
    assert len(texts[0].splitlines()) == len(texts[1].splitlines())


def test_offloaded_moments_come_to_the_device_in_parts(llama):
    text = lowered(llama, replace(GPU, attention_kernel="xla"), "cuda", offload_optimizer=True)
    moves = "".join(kind[0] for kind in re.findall(r'_xla_buffer_placement = "(device|pinned_host)"', text))
    assert moves.count("dp") > 8 and text.count("optimization_barrier") >= moves.count("dp")
