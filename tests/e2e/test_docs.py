"""Run the examples of the README and the docs, on a tiny model and with fewer steps."""

import io
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

import blockzoo

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NEEDS = {"tunix": "tunix", "blockzoo parity": "torch", "from transformers": "torch", "assert_conformance": "torch"}


def blocks(page, language):
    text = page.read_text(encoding="utf-8").replace("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2")
    text = re.sub(r"(max.steps.)(?:[69]0|24)", r"\g<1>2", text)
    text = text.replace("--with-head dspark --", "--with-head dspark --head-steps 2 --max-new-tokens 9 --")
    text = text.replace("with_head: dspark", "with_head: dspark\nhead_steps: 2\nmax_new_tokens: 9")
    text = re.sub(r"--max-new-tokens (200|44)", "--max-new-tokens 9", text)
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def skip_without_extras(code):
    for word, module in NEEDS.items():
        if word in code:
            pytest.importorskip(module)


@pytest.fixture
def workplace(llama, tmp_path, monkeypatch):
    shutil.copytree(llama, tmp_path / "smollm2")
    tiny.edited(llama, tmp_path / "my-config")
    for name in ("train", "eval"):
        tiny.write_rows(tmp_path / f"{name}.jsonl", tiny.CHATS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))


@pytest.mark.usefixtures("workplace")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "\nblockzoo " in "\n" + "".join(blocks(page, "sh"))], ids=lambda p: p.stem
)
def test_commands(page, cli):
    for content in blocks(page, "yaml"):
        Path(content.split()[1]).write_text(content)  # its first line names it
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    for line in lines:
        if line.startswith("blockzoo "):
            skip_without_extras(line)
            result = cli(*shlex.split(line)[1:])
            assert result.status == 0, f"{line}\n{result.err}"
        elif line.startswith("JAX_NUM_CPU_DEVICES"):
            subprocess.run(line.replace("blockzoo", f"{sys.executable} -m blockzoo", 1), shell=True, check=True)


@pytest.mark.usefixtures("workplace", "own_registries")
@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.stem}-{'tunix' if 'tunix' in code else number}")
        for page in PAGES
        for number, code in enumerate(blocks(page, "python"))
    ],
)
def test_python(code):
    skip_without_extras(code)
    if '"diffusion"' in code:  # the model that the guide to block diffusion trains
        blockzoo.save(blockzoo.to_block_diffusion(blockzoo.load("smollm2")), "diffusion")
    Path("example.py").write_text(code)
    names = runpy.run_path("example.py")
    for name in filter(lambda name: name.startswith("test_"), names):
        names[name]()


def test_the_pages_can_be_followed_in_one_folder():
    outputs = [name for page in PAGES for name in re.findall(r"--output(?:-dir)? (\S+)", "".join(blocks(page, "sh")))]
    assert len(outputs) == len(set(outputs)) > 5


def test_the_research_examples_are_short():
    assert max(code.count("\n") for code in blocks(ROOT / "docs/guides/research.md", "python")) < 30


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            assert target.is_file(), f"{page.name}: {file}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
                assert anchor in [title.lower().replace(" ", "-") for title in titles], f"{page.name}: {anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in readme] == []


def test_the_code_names_pages_that_exist():
    for source in (ROOT / "blockzoo").rglob("*.py"):
        for page in re.findall(r"docs/[\w/-]+\.md", source.read_text(encoding="utf-8")):
            assert (ROOT / page).is_file(), f"{source.name}: {page}"


def test_the_demo_reports_its_figures(llama, tmp_path):
    flags = [f"--model={llama}", f"--folder={tmp_path}", "--steps=2", "--head-steps=2", "--head-rows=2"]
    command = [sys.executable, ROOT / "examples/demo.py", *flags, "--max-new-tokens=4"]
    report = subprocess.check_output(command, text=True)
    assert re.search(r"Of 32 held-out answers, 32 are the same.*\n.*tokens a pass, and is \d.*x as fast", report)
