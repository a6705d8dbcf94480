"""Downloads from a mock hub on the loopback interface."""

import hashlib
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from gradice import lm
from tests.lm import tiny

NAME, COMMIT = "someone/tiny", "a" * 40


class MockHubHandler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_headers()

    def do_GET(self):
        self.wfile.write(self.send_headers())

    def log_message(self, *args):
        pass

    def send_headers(self):
        status_code, headers, body = self.build_response(self.server.state, self.path.partition("?")[0])
        self.send_response(status_code)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def build_response(self, state, path):
        if state.is_gated:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if path.startswith(f"/api/models/{NAME}/tree/") and not state.is_mirror:
            templates = [str(file.relative_to(state.directory)) for file in state.directory.glob("*/*.jinja")]
            entries = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in templates]
            return 200, {}, json.dumps(entries).encode()
        if not path.startswith(f"/{NAME}/resolve/"):
            return 404, {}, b""
        filename = path.split("/", 5)[5]
        if filename == state.failing_filename:
            return 400, {}, b""
        if not (state.directory / filename).is_file():
            return 404, {} if state.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}, b""
        body = (state.directory / filename).read_bytes()
        return 200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()}, body


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.HTTPServer(("127.0.0.1", 0), MockHubHandler)
    server.state = SimpleNamespace(
        directory=tiny.write(tmp_path / "remote"), is_mirror=True, is_gated=False, failing_filename=None
    )
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_ETAG_TIMEOUT": 10,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    yield server.state
    server.shutdown()
    thread.join()
    server.server_close()


@pytest.mark.parametrize("is_mirror", [True, False])
def test_a_model_downloads_and_then_loads_offline(hub, is_mirror):
    hub.is_mirror, constants.HF_HUB_ETAG_TIMEOUT = is_mirror, 1_500_000_000
    tiny.update_json(hub.directory / "generation_config.json", eos_token_id=5)
    for constants.HF_HUB_OFFLINE in (False, True):
        assert lm.load(NAME).stop_tokens == (5,)
        assert lm.tokenizer(NAME)("red cat").input_ids == [6, 9]


def test_a_new_process_downloads_with_the_settings_of_its_environment(hub):
    environment = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "0"}
    environment |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    environment |= {"HF_HUB_ETAG_TIMEOUT": "1500000000", "HF_HUB_DOWNLOAD_TIMEOUT": "1500000000"}
    script = f"from gradice.lm.files import ModelSource; ModelSource({NAME!r}).fetch_weight_files()"
    subprocess.run([sys.executable, "-c", script], env=os.environ | environment, check=True)
    assert list(Path(constants.HF_HUB_CACHE).glob("*/snapshots/*/model.safetensors"))


def test_shards_and_named_chat_templates_are_downloaded(hub):
    hub.is_mirror = False
    (hub.directory / "model.safetensors").rename(hub.directory / "a.safetensors")
    tiny.update_json(hub.directory / "model.safetensors.index.json", weight_map={"any": "a.safetensors"})
    (hub.directory / "additional_chat_templates").mkdir()
    (hub.directory / "additional_chat_templates/tool_use.jinja").write_text("cat")
    for constants.HF_HUB_OFFLINE in (False, True):
        assert lm.load(NAME).context == 80
        assert lm.tokenizer(NAME).chat_template["tool_use"] == "cat"


def test_a_cache_that_was_filled_at_a_pinned_revision_loads_offline(hub):
    for file in hub.directory.iterdir():
        snapshot = Path(huggingface_hub.hf_hub_download(NAME, file.name, revision=COMMIT)).parent
    constants.HF_HUB_OFFLINE = True
    assert lm.load(NAME).context == 80
    shutil.copytree(snapshot, snapshot.with_name("b" * 40))
    with pytest.raises(lm.ModelError, match="2 revisions"):
        lm.load(NAME)


def test_offline_errors_say_what_is_not_in_the_cache(hub):
    constants.HF_HUB_OFFLINE = True
    with pytest.raises(lm.ModelError, match=r"config\.json is not in the cache"):
        lm.load(NAME)
    constants.HF_HUB_OFFLINE = False
    huggingface_hub.hf_hub_download(NAME, "config.json")
    constants.HF_HUB_OFFLINE = True
    with pytest.raises(lm.ModelError, match=r"model\.safetensors is not in the cache\. Unset HF_HUB_OFFLINE"):
        lm.load(NAME)
    with pytest.raises(lm.ModelError, match=r"tokenizer\.json is not in the cache"):
        lm.tokenizer(NAME)


def test_a_gated_model_says_to_log_in(hub):
    hub.is_gated = True
    with pytest.raises(lm.ModelError, match=r"It is gated.*log in"):
        lm.load(NAME)


@pytest.mark.parametrize("name", ["someone/absent", "./no/such/directory"])
def test_an_unknown_name_is_an_error(hub, name):
    with pytest.raises(lm.ModelError, match="no such directory"):
        lm.load(name)


def test_a_failed_download_is_not_taken_for_an_absent_file(hub):
    hub.failing_filename = "generation_config.json"
    with pytest.raises(lm.ModelError, match=r"generation_config\.json .* download failed"):
        lm.load(NAME)


def test_a_model_without_safetensors_is_still_reported_as_pickled(hub):
    (hub.directory / "model.safetensors").rename(hub.directory / "pytorch_model.bin")
    with pytest.raises(lm.ModelError, match="Pickled weights"):
        lm.load(NAME)
