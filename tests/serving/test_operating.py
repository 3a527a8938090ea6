"""What an operator sets, sees and changes while the server runs."""

import logging
import os
import shutil

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from transformers.utils.logging import tqdm

from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import MODEL_FOLDER
from kimi_hf.serving.access import Access
from kimi_hf.serving.adapter_folder import AdapterFolder
from kimi_hf.serving.lifetime import reporting_load
from tests.serving.scripted import k3_reply, scripted
from tests.serving.servers import HELLO, JSON, wait_until

PAGE = "http://localhost:3000"


@pytest.fixture
def keys(tmp_path):
    (file := tmp_path / "keys").write_text("\ufeff# The team\r\nann  secret-a\r\n\r\nbo\tsecret-b\r\n")
    return file


@pytest.fixture
def guarded(requests_of, keys):
    with scripted(requests_of["k3"], Access(key_file=keys, origins=[PAGE])) as server:
        server.engine.script = k3_reply("Private thought", "Private answer")
        yield server


@pytest.mark.slow
def test_a_change_of_keys_holds_at_once_and_an_unreadable_file_lets_nobody_in(guarded, keys):
    def status(key):
        return guarded.send(path="/v1/models", headers={"Authorization": f"Bearer {key}"})[0]

    assert [status(x) for x in ("secret-a", "secret-b", "ann", "secret-c", "")] == [200, 200, 401, 401, 401]
    keys.write_text("bo secret-b\ncy secret-c")
    assert [status(x) for x in ("secret-a", "secret-b", "secret-c")] == [401, 200, 200]
    assert guarded.anthropic("secret-c").messages.count_tokens(model="toy", messages=HELLO).input_tokens
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        guarded.anthropic("secret-a").messages.count_tokens(model="toy", messages=HELLO)
    with pytest.raises(openai.AuthenticationError):
        guarded.client("secret-a").responses.create(model="toy", input="Hello")
    keys.unlink()
    assert status("secret-b") == 503


@pytest.mark.slow
def test_only_the_allowed_web_pages_may_call_and_they_need_a_key_too(guarded):
    def ask(method, origin, **headers):
        with guarded.connect() as connection:
            connection.request(method, "/v1/models", headers={"Origin": origin, **headers})
            return (response := connection.getresponse()).status, response.getheader("Access-Control-Allow-Origin")

    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    assert ask("OPTIONS", PAGE, **asking) == ask("GET", PAGE, Authorization="Bearer secret-a") == (200, PAGE)
    assert ask("GET", PAGE) == (401, PAGE)
    assert ask("GET", f"{PAGE}1", Authorization="Bearer secret-a") == (403, None)


@pytest.mark.slow
def test_each_request_has_a_log_line_and_counts_in_the_metrics_without_its_text(guarded, caplog):
    caplog.set_level(logging.INFO, "kimi_hf.serving.requests")
    messages, key = [{"role": "user", "content": "Private question"}], {"Authorization": "Bearer secret-a"}
    usage = guarded.send({"messages": messages}, headers=JSON | key)[1]["usage"]
    assert guarded.send({"model": "Private name"}, "/v1/messages")[0] == 401
    assert guarded.send(path="/Private")[0] == 404
    wait_until(lambda: len(caplog.messages) == 3)
    counts = f"prompt={usage['prompt_tokens']} cached=2 completion={usage['completion_tokens']}"
    assert caplog.messages[0].startswith(f"/v1/chat/completions status=200 key=ann model=toy {counts} ")
    assert caplog.messages[1].startswith("/v1/messages status=401 ")

    assert guarded.send(path="/metrics")[0] == 401
    with guarded.connect() as connection:
        connection.request("GET", "/metrics", headers=key)
        text = connection.getresponse().read().decode()
    samples = {
        (x.name, *x.labels.values()): x.value for kind in text_string_to_metric_families(text) for x in kind.samples
    }
    assert (
        samples["kimi_hf_requests_total", "/v1/messages", "401"] == samples["kimi_hf_first_token_seconds_count",] == 1
    )
    assert samples["kimi_hf_completion_tokens_total",] == usage["completion_tokens"]
    assert (samples["kimi_hf_cached_tokens_total",], samples["kimi_hf_cold_expert_share",]) == (2, 0.25)
    assert not any(word in caplog.text + text for word in ("Private", "secret"))


@pytest.mark.slow
def test_health_needs_no_key_and_shows_the_load_and_a_pass_that_never_ends(guarded):
    guarded.service.engine = None
    with reporting_load(guarded.service), tqdm(total=9, desc="Loading weights") as bar:
        bar.update(4)
        loading = {"status": "loading", "stage": "Loading weights", "done": 4, "total": 9}
        assert guarded.send(path="/health") == (503, loading)
    guarded.service.engine = guarded.engine
    for guarded.engine.stalled, expected in ((599, (200, "ok")), (601, (503, "stuck"))):
        status, state = guarded.send(path="/health")
        assert (status, state["status"]) == expected


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--api-keys", "missing"], "missing"),
        (["--api-keys", "empty"], "holds no key"),
        (["--api-keys", "bare"], "Line 1"),
        (["--allow-origin", "*"], "needs an API key"),
        (["--allow-origin", f"{PAGE}/"], "a scheme and a host"),
        (["--top-p", "2"], "--top-p must be"),
        (["--max-context", "99999999"], "--max-context"),
        (["--adapters", "missing"], "no folder"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_option_is_refused_before_the_load(words, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KIMI_HF_API_KEY", raising=False)
    monkeypatch.setattr("kimi_hf.cli.serve.load_engine", None)
    (tmp_path / "empty").touch()
    (tmp_path / "bare").write_text("secret")
    assert main(["serve", str(MODEL_FOLDER), "--port", "0", *words]) == 1
    printed = capsys.readouterr().err
    assert cause in printed
    assert "secret" not in printed


def test_an_adapter_is_served_once_its_files_are_still_and_sound(tmp_path):
    def write(name, text):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "adapter_config.json").write_text("{}")
        (tmp_path / name / "adapter_model.safetensors").write_text(text)

    def check(folder):
        if (folder / "adapter_model.safetensors").read_text() == "damaged":
            raise ValueError("It is damaged")

    def polled(times):
        applied = []
        for _ in range(times):
            adapters.poll(applied.append)
        return [[os.path.basename(folder) for folder in x.values()] for x in applied]

    write("law", "first")
    adapters = AdapterFolder(tmp_path, "toy", check)
    assert (list(adapters), polled(2)) == (["law"], [])
    for name, text in (("tax", "new"), ("bad", "damaged"), ("toy", "takes the model's name")):
        write(name, text)
    assert (polled(1), polled(3)) == ([], [["law", "tax"]])
    write("law", "the second")
    assert polled(3) == [["law", "tax"]]
    shutil.rmtree(tmp_path / "tax")
    assert (polled(3), list(adapters)) == ([["law"]], ["law"])
    with pytest.raises(ValueError, match="damaged"):
        AdapterFolder(tmp_path, "toy", check)
