import pytest
import tiny

import blockzoo


def test_the_sdar_layout_has_what_its_engines_read(checkpoint, cli, tmp_path):
    base = tiny.edited(checkpoint("qwen3"), tmp_path / "base", without=["rope_parameters"])
    flags = {"contract": tiny.SAME_POSITION, "block_size": 8, "format": "sdar"}
    result = cli("convert", model=base, output_dir=tmp_path / "out", **flags)
    assert "SGLang and LMDeploy take 151669" in result.err and "`block_size: 8`" in result.err
    config = tiny.read_json(tmp_path / "out/config.json")
    expected = {"model_type": "sdar", "architectures": ["SDARForCausalLM"], "rope_theta": 10000.0, "block_size": 8}
    assert config.items() >= (expected | {"mask_token_id": tiny.MASK}).items()
    assert "wrong for this model" in (tmp_path / "out/README.md").read_text()
    tiny.assert_same_tensors(tiny.read_tensors(tmp_path / "out"), tiny.read_tensors(base))

    assert cli("convert", model=tmp_path / "out", output_dir=tmp_path / "back").status == 0
    assert tiny.read_json(tmp_path / "back/config.json")["model_type"] == "block_diffusion_qwen3"
    assert not list((tmp_path / "back").glob("*sdar.py"))


@pytest.mark.parametrize(
    ("case", "flags", "cause"),
    [
        ("llama", {"contract": tiny.SAME_POSITION}, "is a llama model"),
        ("qwen3", {}, "is causal"),
        ("qwen3", {"contract": tiny.SHIFTED}, "has shifted/seed_and_mask"),
        ("qwen3", {"contract": tiny.SAME_POSITION, "context": "noisy"}, "noisy context"),
    ],
)
def test_a_model_that_they_would_run_wrongly_is_refused(checkpoint, cli, tmp_path, case, flags, cause):
    result = cli("convert", model=checkpoint(case), output_dir=tmp_path / "out", format="sdar", **flags)
    assert result.status == 2 and cause in result.err and "--contract same_position/all_masked" in result.err
    assert not (tmp_path / "out").exists()


def test_only_a_diffusion_export_has_the_sampler_and_none_is_taken_from_a_checkpoint(llama, tmp_path):
    out, sampler = tmp_path / "out", "custom_generate/generate.py"
    blockzoo.save(blockzoo.to_block_diffusion(blockzoo.load(llama)), out)
    ours = (out / sampler).read_text()
    assert "\nOFFSET = 1 " in ours and f"= [{tiny.END}]" in ours
    (out / sampler).write_text("raise SystemExit")
    blockzoo.save(blockzoo.load(out), tmp_path / "copy")
    assert (tmp_path / "copy" / sampler).read_text() == ours
    blockzoo.save(blockzoo.load(llama), out, overwrite=True)
    assert not (out / "custom_generate").exists()
