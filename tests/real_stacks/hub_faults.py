"""`load_pretrained` by name, from a mock of the Hub that may fail. Run it with .ci/real-stacks."""

import contextlib
import hashlib
import http.server
import threading
from unittest import mock

import pytest
import transformers
from huggingface_hub import constants

import fmesh
from fmesh.integrations.transformers import load_pretrained

from architectures import assert_same_model, on_meta
from harness import alone, message_of

NAME, COMMIT = "someone/tiny", "0123456789" * 4
CONFIG = transformers.LlamaConfig(
    vocab_size=31, hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2
)


@contextlib.contextmanager
def hub(folder, failing, *, is_mirror):
    """Serves a folder as the one model, and answers 503 for the names in `failing`. A mirror sends a bare 404."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = folder / self.path.rsplit("/", 1)[1]
            data, status, headers = b"", 404, {}
            if file.name in failing:
                status = 503
            elif file.is_file():
                data, status = file.read_bytes(), 200
                headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest()}
            elif not is_mirror:
                headers = {"X-Repo-Commit": COMMIT, "X-Error-Code": "EntryNotFound"}
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(data)}).items():
                self.send_header(key, value)
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(folder.parent / "cache"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        with mock.patch.multiple(constants, **settings), mock.patch("time.sleep"):
            yield
        server.shutdown()


@pytest.mark.parametrize("is_mirror", [False, True], ids=["hub", "mirror"])
def test_a_file_that_cannot_be_reached_is_not_taken_for_absent(is_mirror, tmp_path):
    def job():
        expected = transformers.LlamaForCausalLM(CONFIG).eval()
        expected.generation_config.max_length = 77
        expected.save_pretrained(folder := tmp_path / "model", max_shard_size="5KB")
        shards = sorted(file.name for file in folder.glob("*.safetensors"))

        def loaded():
            load_pretrained(NAME, model := on_meta(transformers.LlamaForCausalLM, expected.config))
            return model

        with hub(folder, failing := set(), is_mirror=is_mirror):
            for name in ("config.json", "generation_config.json", "adapter_config.json", shards[1]):
                failing.add(name)
                assert f"whether it has {name}" in message_of(fmesh.CheckpointError, loaded)
                failing.clear()
            assert_same_model(model := loaded(), expected)
            assert model.generation_config.max_length == 77

            failing.update([*shards, "config.json", "adapter_config.json", "model.safetensors"])
            with mock.patch.object(constants, "HF_HUB_OFFLINE", is_mirror):  # Only the Hub's own 404 is cached.
                assert_same_model(loaded(), expected)

    alone(job)
