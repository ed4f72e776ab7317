import itertools
import json
import logging
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import tokenizers
from oracle import Oracle

import blockzoo
from blockzoo import BlockzooError

lm_eval = pytest.importorskip("lm_eval")

from lm_eval.tasks import TaskManager  # noqa: E402

from blockzoo.integrations.lm_eval import BlockzooLM  # noqa: E402

ROWS = [
    {"question": "Tea or coffee?", "choices": ["tea", "coffee", "no"], "label": 0, "answer": "tea"},
    {"question": "Größe? ", "choices": ["S", "M", "L"], "label": 2, "answer": "L"},
    {"question": "A question that goes on. " * 6, "choices": ["yes", "no"], "label": 1, "answer": "no"},
]
CHOICE = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
WRITING = {"output_type": "generate_until", "generation_kwargs": {"until": ["e", "\n\n"], "max_gen_toks": 12}}
TASKS = {
    "choice": CHOICE,
    "letter": CHOICE | {"doc_to_choice": ["A", "B", "C"], "target_delimiter": "", "gen_prefix": "It is"},
    "cloze": {"output_type": "loglikelihood"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "question"},
    "writing": WRITING,
    "prefixed": WRITING | {"gen_prefix": "So "},
}
MAX_LENGTH = 64


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    data = {"data_files": {"test": str(tiny.write_rows(folder / "rows.jsonl", ROWS))}, "cache_dir": str(folder)}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "fewshot_split": "test"}
    common |= {"doc_to_text": "question", "doc_to_target": "answer"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps(common | task | {"task": name}))
    return folder


@pytest.fixture(scope="module", autouse=True)
def offline():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        patch.setattr("datasets.config.HF_HUB_OFFLINE", True)
        patch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # it runs pip, for seconds
        yield


def hf(folder, **arguments):
    pytest.importorskip("torch")
    from lm_eval.models.huggingface import HFLM

    return HFLM(str(folder), device="cpu", dtype="float32", **arguments)


def requests(*arguments):
    return [SimpleNamespace(args=args) for args in arguments]


def assert_same_scores(ours, theirs):
    assert [total for total, _ in ours] == pytest.approx([total for total, _ in theirs], abs=1e-4)
    assert [is_greedy for _, is_greedy in ours] == [is_greedy for _, is_greedy in theirs]


@pytest.mark.parametrize(
    "flags",
    [{}, {"apply_chat_template": True, "fewshot_as_multiturn": True, "num_fewshot": 1, "system_instruction": "Hm."}],
    ids=["plain", "chat"],
)
def test_tasks_score_as_with_the_hf_backend(llama, tasks, flags):
    def evaluate(model, **arguments):
        manager = TaskManager(include_path=str(tasks), include_defaults=False)
        return lm_eval.simple_evaluate(model, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0, **arguments)

    theirs = evaluate(hf(llama, max_length=MAX_LENGTH), **flags)
    ours = evaluate("blockzoo", model_args=f"pretrained={llama},max_length={MAX_LENGTH}", batch_size="auto", **flags)
    assert ours["config"]["loglikelihood"] == "exact"
    assert ours["config"]["model_num_parameters"] == theirs["config"]["model_num_parameters"]
    for name, task in TASKS.items():
        metrics = {key: value for key, value in theirs["results"][name].items() if isinstance(value, float)}
        assert metrics
        assert {key: ours["results"][name][key] for key in metrics} == pytest.approx(metrics, rel=1e-4)
        for sample, expected in zip(ours["samples"][name], theirs["samples"][name], strict=True):
            assert sample["arguments"] == expected["arguments"]
            found, wanted = sample["filtered_resps"], expected["filtered_resps"]
            if task["output_type"] == "generate_until":
                assert found == wanted
            elif name == "rolling":
                assert found == pytest.approx(wanted, rel=1e-6)
            else:
                assert_same_scores(found, wanted)


@pytest.mark.parametrize(
    ("tokenizer_adds", "add_bos_token"), list(itertools.product([True, False], [None, True, False]))
)
def test_bos_and_empty_contexts_are_as_in_the_hf_backend(llama, tmp_path, tokenizer_adds, add_bos_token):
    folder, core = tiny.edited(llama, tmp_path / "bos"), tiny.byte_tokenizer()
    if tokenizer_adds:
        core.post_processor = tokenizers.processors.TemplateProcessing("<turn> $A", None, [("<turn>", tiny.TURN)])
    core.save(str(folder / "tokenizer.json"))
    tiny.edit_json(folder / "tokenizer_config.json", bos_token="<turn>")
    ours, theirs = BlockzooLM(folder, add_bos_token=add_bos_token), hf(folder, add_bos_token=add_bos_token)
    pairs = requests(("Hi ", "you"), ("<turn>Hi", " you"), ("", "Hi"), ("", "<turn>Hi"))
    assert_same_scores(ours.loglikelihood(pairs), theirs.loglikelihood(pairs))
    texts = requests(("Hi",), ("<turn>Hi",))
    assert ours.loglikelihood_rolling(texts) == pytest.approx(theirs.loglikelihood_rolling(texts), abs=1e-4)


@pytest.mark.parametrize("content", ["message['content']", "message['content'] | trim"])
def test_open_and_refused_messages_render_as_in_the_hf_backend(llama, tmp_path, content):
    folder = tiny.edited(llama, tmp_path / "strict")
    refusal = "{% if messages[0]['role'] == 'system' %}{{ raise_exception('No.') }}{% endif %}{{ enable_thinking }}"
    template = refusal + tiny.TEMPLATE.replace("message['content']", content)
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=template)
    ours, theirs = BlockzooLM(folder, enable_thinking=False), hf(folder, enable_thinking=False)
    chat = [{"role": "system", "content": "Hm."}, *tiny.chat("So?", "So ")["messages"]]
    assert ours.apply_chat_template(chat, False) == theirs.apply_chat_template(chat, False)
    assert ours.chat_template(True) == template


def test_is_greedy_holds_for_the_greedy_continuation_only(llama):
    context = tiny.byte_tokenizer().encode("Tea?").ids
    greedy = Oracle(llama, mask_id=None).generate(context, 3, stops=())
    endings = [greedy, greedy[:1], [greedy[0] ^ 1], [*greedy[:2], greedy[2] ^ 1]]
    scores = BlockzooLM(llama)._loglikelihood_tokens([(("", ""), context, ending) for ending in endings])
    assert [is_greedy for _, is_greedy in scores] == [True, True, False, False]


def test_generation_follows_the_checkpoint_and_each_request_as_the_hf_backend(llama, tmp_path):
    folder = tiny.edited(llama, tmp_path / "penalised")
    tiny.edit_json(folder / "generation_config.json", repetition_penalty=3.0, do_sample=True, temperature=2.0)
    ours, theirs = BlockzooLM(folder, max_length=MAX_LENGTH), hf(folder, max_length=MAX_LENGTH)
    short = {"max_gen_toks": 12}
    (whole,) = ours.generate_until(requests(("Tea?", short)))
    stop = next(letter for letter in whole[2:] if letter.isascii())
    settings = [{}, {"until": stop}, {"repetition_penalty": 1.0, "num_beams": 1}, {"temperature": 3.0, "top_k": 1}]
    asked = requests(*(("Tea?", short | setting) for setting in settings), ("Long. " * 20, {"max_new_tokens": 3}))
    answers = ours.generate_until(asked)
    assert answers == theirs.generate_until(asked)
    assert answers[1] == whole.split(stop)[0] != whole

    thinking = {"max_length": MAX_LENGTH, "think_end_token": tiny.byte_tokenizer().encode(stop).ids[0]}
    after = BlockzooLM(folder, **thinking).generate_until(asked[:1])
    assert after == hf(folder, **thinking).generate_until(asked[:1]) != [whole]

    repeats = requests(*[("Tea?", short | {"do_sample": True, "temperature": 1.0})] * 5)
    sampled = ours.generate_until(repeats)
    assert len(set(sampled)) == 5
    assert ours.generate_until(repeats) == sampled


def slow_bound(oracle, context, continuation):
    """The mean over every order of writing each block's part of the continuation. The rest of a block stays masked."""
    ids, total = [*context, *continuation], 0.0
    for block, places in itertools.groupby(range(len(context), len(ids)), lambda at: at // oracle.size):
        positions, end = list(places), (block + 1) * oracle.size
        seeds = [at for at in positions if at % oracle.size < oracle.offset]
        orders = [(*seeds, *order) for order in itertools.permutations(positions[len(seeds) :])]
        for order, step in itertools.product(orders, range(len(positions))):
            canvas = [tiny.MASK if at in order[step:] or at >= len(ids) else ids[at] for at in range(end)]
            total += oracle.predict(canvas, order[step])[ids[order[step]]] / len(orders)
    return total


def left_to_right(oracle, context, count):
    ids = list(context)
    for _ in range(count):
        log_probs = oracle.predict(ids + [tiny.MASK] * (oracle.size - len(ids) % oracle.size), len(ids))
        ids.append(int(np.where(np.arange(tiny.VOCAB) == tiny.MASK, -np.inf, log_probs).argmax()))
    return ids[len(context) :]


def score_ids(model, pairs):
    return model._loglikelihood_tokens([(("", ""), *pair) for pair in pairs])


@pytest.fixture(scope="module", params=tiny.CONTRACTS)
def diffusion(llama, request):
    return blockzoo.to_block_diffusion(blockzoo.load(llama), contract=request.param)


def test_a_diffusion_model_scores_the_slow_bound_and_says_so(llama, diffusion, caplog):
    model, oracle, ids = BlockzooLM(diffusion), Oracle(llama, *diffusion.grid), tiny.token_ids(1, 90)[0].tolist()
    pairs = [(ids[:start], ids[start : start + count]) for start in (1, 3, 4, 6) for count in (1, 2, 3, 7)]
    pairs.append((ids[:2], ids[2:]))  # its canvases overflow a row
    expected = [(slow_bound(oracle, *pair), False) for pair in pairs]
    for start, count in ((2, 7), (4, 1)):
        greedy = left_to_right(oracle, ids[:start], count)
        for ending in (greedy, [*greedy[:-1], greedy[-1] ^ 1]):
            pairs.append((ids[:start], ending))
            expected.append((slow_bound(oracle, *pairs[-1]), ending == greedy))
    with caplog.at_level(logging.WARNING):
        assert_same_scores(score_ids(model, pairs), expected)
    assert "lower bound" in caplog.text
    assert model.get_model_info()["loglikelihood"] == "lower bound"


def test_the_bound_neither_leaks_nor_charges_for_the_rest_of_the_block(diffusion):
    """The chances of all next tokens add up to 1, wherever in its block that token stands."""
    for length in (4, 5, 6):
        scores = score_ids(BlockzooLM(diffusion), [([9] * length, [token]) for token in range(tiny.VOCAB)])
        assert sum(np.exp(total) for total, _ in scores) == pytest.approx(1, abs=1e-4)


def test_rolling_windows_of_a_diffusion_model_score_each_token_once(llama, diffusion):
    oracle, text = Oracle(llama, *diffusion.grid), "Ten tokens"
    ids = tiny.byte_tokenizer().encode(text).ids
    first = slow_bound(oracle, [tiny.END], ids[:7])
    assert first == pytest.approx(-oracle.bound([tiny.END, *ids[:7]], 1))  # whole blocks have the bound of `eval`
    scores = BlockzooLM(diffusion, max_length=8).loglikelihood_rolling(requests((text,), ("",)))
    assert scores == pytest.approx([first + slow_bound(oracle, ids[2:7], ids[7:]), 0], abs=1e-4)


def test_a_sampled_bound_is_unbiased_and_independent_of_other_requests(diffusion):
    pair = ("Tea", " or coffee")
    ((exact, _),) = BlockzooLM(diffusion).loglikelihood(requests(pair))
    models = [BlockzooLM(diffusion, samples=2, seed=seed) for seed in range(30)]
    totals = np.array([model.loglikelihood(requests(pair))[0][0] for model in models])
    assert totals.mean() == pytest.approx(exact, abs=4 * totals.std() / np.sqrt(30))
    assert models[0].loglikelihood(requests(("Other", " one"), pair))[1][0] == pytest.approx(totals[0], abs=1e-4)
    assert models[0].get_model_info()["loglikelihood"] == "estimate of a lower bound"


@pytest.mark.parametrize(
    ("arguments", "kwargs", "message"),
    [
        ({"model": "another"}, {}, "Name one model"),
        ({"max_lenght": 9}, {}, "Did you mean 'max_length'"),
        ({"temperature": 1}, {}, "--gen_kwargs"),
        ({"batch_size": "many"}, {}, "batch_size cannot be 'many'"),
        ({"max_length": 257}, {}, "Use 2 to 256"),
        ({"enable_thinking": True}, {}, "Add think_end_token"),
        ({}, {"num_beams": 4, "min_p": 0.1}, "cannot follow min_p, num_beams"),
        ({}, {"do_sample": True}, "needs a temperature"),
        ({}, {"until": 5}, "until cannot be 5"),
        ({}, {"max_gen_toks": 9, "top_p": 2}, "top_p in generation_kwargs"),
        ({}, {"max_gen_toks": 256}, "no room for a prompt"),
    ],
)
def test_mistakes_are_refused_before_the_weights_load(llama, tmp_path, arguments, kwargs, message):
    folder = tiny.edited(llama, tmp_path / "no-weights", tensors={})
    with pytest.raises(BlockzooError, match=message):
        BlockzooLM(folder, **arguments).generate_until(requests(("Hi", kwargs)))


@pytest.mark.parametrize(("continuation", "message"), [("", "adds no token"), ("x" * 9, "does not fit")])
def test_a_continuation_without_a_score_is_refused(llama, continuation, message):
    with pytest.raises(BlockzooError, match=message):
        BlockzooLM(llama, max_length=8).loglikelihood(requests(("Hi", continuation)))


WITHOUT_TORCH = """
import runpy, sys
from functools import partial
from types import SimpleNamespace
from blockzoo.integrations.lm_eval import BlockzooLM

model = BlockzooLM(sys.argv.pop(1), max_length=64)
model.loglikelihood([SimpleNamespace(args=(model.apply_chat_template([{"role": "user", "content": "Hi"}]), "Yes"))])
model.generate_until([SimpleNamespace(args=("Hi", {"max_gen_toks": 12}))])
assert not {"torch", "transformers"} & sys.modules.keys()

# lm-eval and datasets import them where they are installed, so from here on they seem not to be.
import datasets, lm_eval.tasks, lm_eval.utils
lm_eval.utils.is_torch_available = lm_eval.utils.is_transformers_available = lambda: False
datasets.config.TORCH_AVAILABLE = datasets.config.TRANSFORMERS_AVAILABLE = False
lm_eval.tasks.TaskManager = partial(lm_eval.tasks.TaskManager, include_defaults=False)  # it reads thousands of files
runpy.run_module("blockzoo.integrations.lm_eval", run_name="__main__")
assert not {"torch", "transformers"} & sys.modules.keys()
"""


def test_the_command_runs_without_torch(llama, tasks, tmp_path):
    flags = [
        "--model",
        "blockzoo",
        "--model_args",
        f"model={llama}",
        "--apply_chat_template",
        "--output_path",
        tmp_path,
    ]
    flags += ["--tasks", tasks / "choice.yaml", tasks / "rolling.yaml"]
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, llama, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = tiny.read_json(next(tmp_path.rglob("results_*.json")))
    assert results["results"].keys() == {"choice", "rolling"}
    assert (results["config"]["loglikelihood"], results["chat_template"]) == ("exact", tiny.TEMPLATE)
