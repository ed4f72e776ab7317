"""Which hosts and web pages the server answers."""

from types import SimpleNamespace

import pytest

pytest.importorskip("fastapi")

from fastapi.testclient import TestClient

from blockzoo.options.serving import ServerOptions
from blockzoo.serving.access import Access
from blockzoo.serving.app import Endpoints

PAGE = "http://page.example"


def client_of(address="127.0.0.1", **given):
    """It calls the application in this process. No request gets as far as the engine."""
    options = ServerOptions(served_model_name="tiny", **given)
    metrics = SimpleNamespace(requests=SimpleNamespace(labels=lambda _: SimpleNamespace(inc=lambda: None)))
    app = Endpoints(None, None, None, metrics, options).app(Access(options, address))
    return TestClient(app, base_url="http://localhost:8000", headers={"authorization": "Bearer key"})


@pytest.mark.parametrize(
    ("options", "headers", "status"),
    [
        ({}, {}, 200),
        ({}, {"host": "127.0.0.1:8000"}, 200),
        ({}, {"host": "[::1]:8000"}, 200),
        ({}, {"host": "page.example:8000"}, 403),
        ({}, {"host": "localhost.page.example"}, 403),
        ({}, {"origin": PAGE}, 403),
        ({}, {"origin": "null"}, 403),
        ({"allowed_hosts": ["Box.example"]}, {"host": "box.example:80"}, 200),
        ({"allowed_origins": [f"{PAGE}/"]}, {"origin": PAGE}, 200),
        ({"allowed_origins": [PAGE]}, {"origin": f"{PAGE}:81"}, 403),
        ({"api_key": "key"}, {"host": "proxy.example", "origin": PAGE}, 200),
        ({"api_key": "key", "allowed_hosts": ["box.example"]}, {"host": "proxy.example"}, 403),
        ({"address": "0.0.0.0"}, {"host": "box.example"}, 200),
        ({"address": "0.0.0.0"}, {"origin": PAGE}, 403),
    ],
    ids=str,
)
def test_who_is_answered(options, headers, status):
    assert client_of(**options).get("/v1/models", headers=headers).status_code == status


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_a_pages_plain_post_is_refused_before_it_is_read(path):
    response = client_of().post(path, content="{", headers={"origin": PAGE, "content-type": "text/plain"})
    assert response.status_code == 403 and "--allowed-origins" in response.text
    assert client_of().post(path, content="{").json()["error"]["message"].endswith("Mend it.")


def test_an_allowed_page_passes_the_browsers_check():
    asked = {"origin": PAGE, "access-control-request-method": "POST", "access-control-request-headers": "content-type"}
    response = client_of(allowed_origins=[PAGE]).options("/v1/completions", headers=asked)
    assert response.headers["access-control-allow-origin"] == PAGE
