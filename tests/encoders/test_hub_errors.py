import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from embedstore import ModelError
from embedstore.encoders.checkpoint import find_checkpoint


@pytest.mark.parametrize(
    ("status_code", "error_code", "message"),
    [
        (429, None, "limiting the rate"),
        (401, "GatedRepo", "is gated"),
        (404, "RepoNotFound", "no public model"),
        (503, None, "HTTP 503"),
        (None, None, "cannot reach the hub"),
        (None, "offline", "HF_HUB_OFFLINE"),
    ],
)
def test_each_download_failure_has_specific_advice(
    status_code, error_code, message, monkeypatch, tmp_path
):
    class MockHubHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            if status_code:
                self.send_response(status_code)
                self.send_header("X-Error-Code", error_code or "")
                self.end_headers()

    with HTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url_template = (
            f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        )
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", error_code == "offline")
        monkeypatch.setattr("time.sleep", lambda _: None)  # the client's retry backoff
        with pytest.raises(ModelError, match=message) as error_info:
            find_checkpoint("some/model")
        server.shutdown()
    suggests_model_names = "Pass one of" in str(error_info.value)
    assert suggests_model_names == (error_code == "RepoNotFound")
