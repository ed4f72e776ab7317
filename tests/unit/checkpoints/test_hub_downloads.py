"""The real Hub client, against a small Hub on loopback."""

import hashlib
import json
import socketserver
import threading
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

import dflash_heads
import huggingface_hub
import pytest
import tiny
from conversion import QUERY
from huggingface_hub import constants

import blockzoo
from blockzoo import BlockzooError
from blockzoo.checkpoints.export.save import convert
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.checkpoints.summary import summarise
from blockzoo.generation.generator import GenerationSetup
from blockzoo.options.generation import GENERATION_GROUPS
from blockzoo.options.keywords import Keywords
from blockzoo.options.model import DiffusionOptions

REPO, NEW, OLD = "someone/model", "a" * 40, "b" * 40
TOOL_USE = "additional_chat_templates/tool_use.jinja"
needs_listing = pytest.mark.skipif(not hasattr(huggingface_hub, "get_cached_repo_tree"), reason="an older client")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        if hub.fault == "no connection":
            return None
        action, revision, name = [*path.partition(REPO)[2].split("/", 3)[1:], "", "", ""][:3]
        commit = {"": NEW, "main": NEW, "v1": OLD}.get(revision, revision)
        if commit not in hub.commits:
            return self.reply(b"", 404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if action == "resolve":
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[name]).hexdigest()}
            is_faulty = hub.fault and name.endswith(".safetensors") and self.command == "GET"
            content = files[name][:99] if is_faulty and hub.fault == "short" else files[name]
            return self.reply(content, 200, headers, sent=99 if is_faulty else None)
        tree = [{"type": "file", "path": name, "size": len(content), "oid": "0"} for name, content in files.items()]
        info = {"id": REPO, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.reply(json.dumps(tree if action == "tree" else info).encode(), 200, {})

    do_HEAD = do_GET

    def reply(self, content, status, headers, sent=None):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(content)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content[:sent] if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    """The branch main holds the tiny Llama. The tag v1 has a shorter context, and a projection of zeros."""
    tensors = tiny.read_tensors(llama)
    old = tiny.edited(llama, tmp_path / "v1", tensors | {QUERY: 0 * tensors[QUERY]}, max_position_embeddings=99)
    extras = {"LICENSE": b"Free.", "merges.txt": b"", TOOL_USE: b"Tools."}
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.fault, server.snapshot = None, tmp_path / "cache/models--someone--model/snapshots" / NEW
        server.commits = {
            commit: {file.name: file.read_bytes() for file in folder.iterdir()} | extras
            for commit, folder in ((NEW, llama), (OLD, old))
        }
        endpoint = f"http://127.0.0.1:{server.server_address[1]}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["HF_HUB_OFFLINE", "no connection"])
def go_offline(request, hub, monkeypatch):
    if request.param == "HF_HUB_OFFLINE":
        return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return lambda: setattr(hub, "fault", request.param)


def test_a_revision_gives_the_config_and_the_weights_of_one_commit(hub, tmp_path):
    assert [summarise(REPO, revision)["context_length"] for revision in (None, "v1", OLD)] == [256, 99, 99]
    assert not blockzoo.load(REPO, revision="v1").model.layers[0].self_attn.q_proj.weight[...].any()
    convert(REPO, tmp_path / "out", None, DiffusionOptions(), "v1")
    assert not tiny.read_tensors(tmp_path / "out")[QUERY].any()
    assert (tmp_path / "out" / TOOL_USE).read_text() == "Tools."
    assert f"{REPO} at revision v1" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize(
    "command", ["train", "eval", "generate", "chat", "data", "convert", "inspect", "check", "parity", "plan"]
)
def test_every_command_asks_the_hub_for_its_revision(hub, cli, chats, tmp_path, command):
    flags = {"data": chats} if command in ("train", "eval", "generate", "data") else {}
    flags |= {"output_dir": tmp_path / "out"} if command in ("train", "convert") else {}
    result = cli(command, model=REPO, revision="v2", **flags)
    assert result.status == 2 and "has no revision 'v2'" in result.err


def test_a_revision_that_cannot_apply_is_refused(hub, llama):
    for model, revision, message in [
        (REPO, "v2", "has no revision 'v2'"),
        (REPO, "c" * 40, "has no revision 'ccc"),
        (REPO, "", "cannot be ''"),
        (llama, "v1", "is a local folder"),
        (blockzoo.load(llama), "v1", "A loaded model"),
    ]:
        for function in (blockzoo.load, blockzoo.check):
            with pytest.raises(BlockzooError, match=message):
                function(model, revision=revision)


def test_a_card_names_the_real_base_its_licence_and_the_data_through_every_export(hub, tmp_path, monkeypatch):
    hub.commits[NEW]["README.md"] = b"---\nlicense: other\nlicense_name: own\nbase_model: [someone/older]\n---\n"
    monkeypatch.setattr("blockzoo.data.readers.hub.read_hub", lambda *_: (("a row", row) for row in tiny.CHATS))
    convert(REPO, tmp_path / "converted", None, DiffusionOptions())
    data = ["someone/chats", tiny.write_rows(tmp_path / "private.jsonl", tiny.CHATS)]
    blockzoo.train(tmp_path / "converted", data, tmp_path / "tuned", max_steps=1, batch_size=1, row_length=96)
    convert(tmp_path / "tuned", tmp_path / "again", "bfloat16", DiffusionOptions())
    fields = huggingface_hub.metadata_load(tmp_path / "again/README.md")
    expected = {"base_model": REPO, "license": "other", "license_name": "own", "datasets": ["someone/chats"]}
    assert fields == {"library_name": "transformers", "tags": ["blockzoo"], **expected}


def test_a_model_on_the_hub_brings_its_head(hub, tmp_path):
    base = dflash_heads.write_base(tmp_path, "llama", by_transformers=False)
    hub.commits[NEW] = {file.name: file.read_bytes() for file in base.iterdir()}
    head = dflash_heads.write(tmp_path / "head", dflash_heads.dflash_config(), dflash_heads.tensors())
    hub.commits[NEW] |= {f"draft/{file.name}": file.read_bytes() for file in head.iterdir()}
    assert not GenerationSetup(REPO, Keywords({"schedule": "plain"}, *GENERATION_GROUPS)).can_draft
    assert not (hub.snapshot / "draft/model.safetensors").exists()
    assert GenerationSetup(REPO, Keywords({}, *GENERATION_GROUPS)).can_draft


def test_offline_a_cached_model_loads(hub, go_offline, llama, tmp_path):
    blockzoo.load(REPO)
    go_offline()
    convert(REPO, tmp_path / "out", None, DiffusionOptions())
    tiny.assert_same_tensors(tiny.read_tensors(tmp_path / "out"), tiny.read_tensors(llama))


@needs_listing
def test_offline_a_cache_that_lacks_a_file_is_refused(hub, go_offline):
    blockzoo.load(REPO)
    go_offline()
    for name in (min(hub.snapshot.glob("*.safetensors")).name, TOOL_USE, "generation_config.json"):
        (hub.snapshot / name).rename(aside := hub.snapshot / "aside")
        with pytest.raises(BlockzooError, match=r"did not serve it.*the cache must hold all"):
            blockzoo.load(REPO)
        aside.rename(hub.snapshot / name)


def test_offline_a_model_that_was_never_fetched_is_named(go_offline):
    go_offline()
    with pytest.raises(BlockzooError, match="did not serve it at v1"):
        CheckpointMetadata.read(REPO, "v1")


@pytest.mark.parametrize("fault", ["drops", "short"])
def test_a_download_that_keeps_failing_gives_one_message_and_can_be_repeated(hub, fault, caplog):
    hub.fault = fault
    with pytest.raises(BlockzooError, match=r"(peer closed|should be of size).*Check the"):
        blockzoo.load(REPO)
    assert "Error while downloading" not in caplog.text
    hub.fault = None
    assert blockzoo.load(REPO).config.vocab_size == tiny.VOCAB


def test_stale_shards_are_not_downloaded(hub):
    hub.commits[NEW]["model.safetensors"] = hub.commits[OLD]["model.safetensors"]
    assert not blockzoo.load(REPO).model.layers[0].self_attn.q_proj.weight[...].any()
    assert [file.name for file in hub.snapshot.glob("*.safetensors")] == ["model.safetensors"]


@needs_listing
def test_a_pickled_adapter_in_a_repository_is_refused_and_not_downloaded(hub):
    hub.commits[NEW] |= {"adapter_model.bin": b"A pickle.", "adapter_config.json": b'{"peft_type": "LORA"}'}
    with pytest.raises(BlockzooError, match="never opened"):
        blockzoo.load(REPO)
    assert not list(hub.snapshot.glob("*model*"))


def test_an_adapter_names_the_commit_of_its_base_and_loads_from_the_hub(hub, tmp_path):
    options = {"max_steps": 2, "batch_size": 1, "lora_rank": 2, "revision": "v1"}
    blockzoo.train(REPO, tiny.CHATS, run := tmp_path / "run", **options)
    config = tiny.read_json(run / "adapter/adapter_config.json")
    assert (config["base_model_name_or_path"], config["revision"]) == (REPO, OLD)
    hub.commits[NEW] = {file.name: file.read_bytes() for file in (run / "adapter").iterdir() if file.is_file()}
    convert(REPO, tmp_path / "out", None, DiffusionOptions())
    assert tiny.read_json(tmp_path / "out/config.json")["max_position_embeddings"] == 99
    merged, expected = tiny.read_tensors(tmp_path / "out")[QUERY], tiny.read_tensors(run)[QUERY]
    assert expected.any() and merged == pytest.approx(expected, abs=1e-9)


def test_another_tokenizer_brings_its_named_templates(hub, llama):
    assert dict(CheckpointMetadata.read(llama).with_tokenizer(REPO).files)[TOOL_USE] == b"Tools."
