"""Keys, model names, CORS, and what the server says about itself."""

import functools
import json
import re

import pytest

import dsv4jax
from dsv4jax.server.access import Cors, tls_context
from dsv4jax.server.service import PATHS
from tests.server.harness import MODEL

TEXT = "/v1/completions"
PAGE = "https://chat.example"


@pytest.mark.parametrize("public_metrics", [False, True])
def test_any_key_opens_the_server_and_a_flag_opens_its_metrics(serve, public_metrics):
    served = serve(server={"api_key": ["one", "two"], "public_metrics": public_metrics})
    offers = [{"x-api-key": "one"}, {"Authorization": "Bearer two"}, {"x-api-key": "onetwo"}, {"x-api-key": ""}]
    assert [served.fetch("/v1/models", None, offer)[0] for offer in offers] == [200, 200, 401, 401]
    statuses = [served.fetch(path)[0] for path in ("/health", "/metrics", "/version", "/openapi.json")]
    assert statuses == [200, 200 if public_metrics else 401, 401, 401]


def test_a_model_with_two_names(serve):
    served = serve(aliases=["org/other"])
    assert [model.id for model in served.openai.models.list()] == [MODEL, "org/other"]
    assert served.openai.models.retrieve("org/other").id == "org/other"
    assert served.fetch(TEXT, {"prompt": "Hi", "model": "org/other"})[1]["model"] == MODEL
    status, refusal = served.fetch(TEXT, {"prompt": "Hi", "model": "third"})
    assert status == 404 and "'org/other'" in refusal["error"]["message"]
    assert served.fetch("/v1/models/third")[0] == 404


def test_cors(serve, served):
    guarded = serve(server={"api_key": "sesame", "allowed_origins": [PAGE]})
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-stainless-os"}
    allowed = guarded.send(TEXT, None, asks | {"Origin": PAGE}, "OPTIONS").getresponse()
    assert (allowed.status, allowed.headers["Access-Control-Allow-Origin"]) == (204, PAGE)
    assert allowed.headers["Access-Control-Allow-Headers"] == "authorization, x-stainless-os"
    for key, status in (("sesame", 200), ("wrong", 401)):
        reply = guarded.send(TEXT, {"prompt": "Hi", "stream": True}, {"Origin": PAGE, "x-api-key": key}).getresponse()
        assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (status, PAGE)
    for server, origin in ((guarded, "https://other.example"), (served, PAGE)):
        refused = server.send(TEXT, None, asks | {"Origin": origin}, "OPTIONS").getresponse()
        assert refused.status >= 400 and "Access-Control-Allow-Origin" not in refused.headers
    assert Cors(["*"]).response_headers("GET", {"Origin": PAGE})["Access-Control-Allow-Origin"] == "*"


def test_an_origin_or_a_certificate_that_cannot_work_is_refused_by_name(tmp_path):
    for origin in ("chat.example", f"{PAGE}/"):
        with pytest.raises(ValueError, match=origin):
            Cors([origin])
    with pytest.raises(ValueError, match=r"missing\.pem"):
        tls_context(str(tmp_path / "missing.pem"), None)


def test_the_version_and_the_openapi_document(served):
    assert served.fetch("/version") == (200, {"version": dsv4jax.__version__})
    _, document = served.fetch("/openapi.json")
    assert {path for path, methods in document["paths"].items() if "post" in methods} == set(PATHS)
    for path, methods in document["paths"].items():
        assert "post" in methods or served.fetch(path.format(name=MODEL))[0] == 200
    references = re.findall(r'"\$ref": "#/([^"]+)"', json.dumps(document))
    assert references and all(functools.reduce(dict.get, one.split("/"), document) for one in references)
