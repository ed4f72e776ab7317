"""What a release stored still opens, and gives the results that it gave then."""

import json
import shutil

import pytest
import released
import released_drafters
from released import FIXTURES

import blockzoo

RESULTS = json.loads((FIXTURES / "results.json").read_text())
DRAFTER_RESULTS = json.loads((released_drafters.FIXTURES / "results.json").read_text())


def to_rounding(expected):
    """Floats anywhere inside may differ by rounding. Token ids and counts may not."""
    if isinstance(expected, dict):
        return {key: to_rounding(value) for key, value in expected.items()}
    if isinstance(expected, list):
        return list(map(to_rounding, expected))
    return pytest.approx(expected, rel=1e-4, abs=1e-4) if isinstance(expected, float) else expected


def test_a_diffusion_export_gives_the_same_logits_bound_and_answers():
    assert released.export_results(FIXTURES) == to_rounding(RESULTS["export"])


@pytest.mark.parametrize("schedule", RESULTS["head"])
def test_a_draft_head_gives_the_same_answers_in_the_same_passes(schedule):
    assert released.head_results(FIXTURES, schedule) == to_rounding(RESULTS["head"][schedule])


@pytest.mark.parametrize("name", RESULTS["runs"])
def test_a_stopped_run_exports_and_resumes_to_the_same_weights(name, tmp_path):
    found, expected = released.run_results(FIXTURES, name, tmp_path), RESULTS["runs"][name]
    assert found == to_rounding(expected)
    rates = [[line["learning_rate"] for line in result["metrics"]] for result in (found, expected)]
    assert rates[0] == pytest.approx(rates[1], rel=1e-6)


def test_a_stopped_run_whose_data_encodes_differently_exports_and_goes_on(tmp_path):
    (base, options), expected = released.RUNS["lora-run"], RESULTS["runs"]["lora-run"]
    folder, rows = shutil.copytree(FIXTURES / "lora-run", tmp_path / "run"), released.CHATS[1:]
    with pytest.raises(blockzoo.BlockzooError, match=r"this release .* encodes it differently.*--accept-changed-data"):
        blockzoo.train(FIXTURES / base, rows, folder, **options)
    blockzoo.train(FIXTURES / base, rows, folder, export_only=True, **options)
    assert released.weight_summary(folder) == to_rounding(expected["stopped weights"])
    metrics = blockzoo.train(FIXTURES / base, rows, folder, accept_changed_data=True, **options).metrics
    rates = [[line["learning_rate"] for line in lines] for lines in (metrics, expected["metrics"])]
    assert rates[0] == pytest.approx(rates[1], rel=1e-6)


@pytest.mark.parametrize("name", [*released_drafters.MODELS, *released_drafters.HEADS])
def test_an_export_an_adapter_or_a_head_gives_the_same_answers_in_the_same_passes(name):
    assert released_drafters.answers(released_drafters.FIXTURES, name) == DRAFTER_RESULTS[name]


@pytest.mark.parametrize("name", released_drafters.RUNS)
def test_a_stopped_run_with_checksums_resumes_to_the_same_weights(name, tmp_path):
    found = released_drafters.run_results(released_drafters.FIXTURES, name, tmp_path)
    assert found == to_rounding(DRAFTER_RESULTS[name])


@pytest.mark.parametrize("folder", [FIXTURES, released_drafters.FIXTURES], ids=lambda folder: folder.name)
def test_the_fixtures_stay_small(folder):
    assert sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) < 10**6
