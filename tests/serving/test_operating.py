"""What an operator sets, sees and changes while the server runs."""

import json
import logging
import shutil
import signal

import anthropic
import openai
import pytest
import torch
from peft import LoraConfig, get_peft_model
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForImageTextToText
from transformers.utils.logging import tqdm

from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import MODEL_FOLDER
from kimi_hf.serving.access import Access
from kimi_hf.serving.lifetime import reporting_load
from tests.serving.scripted import k3_reply, scripted
from tests.serving.servers import ENDLESS, HELLO, JSON, PICTURES, about, serving, wait_until
from tests.support import tiny_model

IDS = list(range(65, 75))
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
def test_health_answers_during_a_load_without_progress_bars(guarded, monkeypatch):
    monkeypatch.setattr("transformers.utils.logging._tqdm_active", False)
    monkeypatch.setattr(guarded.service, "engine", None)
    with reporting_load(guarded.service), tqdm(total=9, desc="Loading weights"):
        loading = {"status": "loading", "stage": "Loading weights", "done": None, "total": None}
        assert guarded.send(path="/health") == (503, loading)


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


def as_served():
    return AutoModelForImageTextToText.from_pretrained(MODEL_FOLDER)


def save_adapter(folder, seed, options=None, **sizes):
    torch.manual_seed(seed)
    model = tiny_model(**sizes) if sizes else as_served()
    config = LoraConfig(target_modules=["o_proj"], **options or {"init_lora_weights": False})
    (tuned := get_peft_model(model, config).eval()).save_pretrained(folder)
    return tuned


@torch.no_grad()
def likeliest(model):
    """The three highest log-probabilities after `IDS`."""
    return pytest.approx(
        model(input_ids=torch.tensor([IDS])).logits[0, -1].float().log_softmax(-1).topk(3)[0].tolist(), abs=0.05
    )


def test_an_adapter_of_another_model_is_refused_before_the_load(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("kimi_hf.cli.serve.load_engine", None)
    save_adapter(tmp_path / "other", 0, vision=False)
    assert main(["serve", str(MODEL_FOLDER), "--port", "0", "--adapters", str(tmp_path)]) == 1
    assert str(tmp_path / "other") in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "place"), [({"modules_to_save": ["lm_head"]}, "many"), ({"init_lora_weights": "pissa"}, "one")]
)
def test_so_is_one_that_would_change_the_others(options, place, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("kimi_hf.cli.serve.load_engine", None)
    (tmp_path / "many").mkdir()
    save_adapter(saved := tmp_path / place / "a", 0, options)
    words = ["--adapters", str(tmp_path / "many"), *(["--adapter", str(saved)] if place == "one" else [])]
    assert main(["serve", str(MODEL_FOLDER), "--port", "0", *words]) == 1
    assert "which all adapters share" in capsys.readouterr().err


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def law(folder):
    return likeliest(save_adapter(folder / "law", 0))


@pytest.fixture(scope="module")
def server(folder, law):
    options = "--adapters", folder, "--max-context", 5000, "--reasoning-budget", 2, "--temperature", 0
    with serving(MODEL_FOLDER, *options) as running:
        yield running


@pytest.mark.slow
def test_the_options_hold_where_a_request_does_not_say(server):
    def reasoning(**fields):
        return server.send({"messages": about(PICTURES[0])} | fields)[1]["choices"][0]["message"]["reasoning_content"]

    assert reasoning(thinking={"budget_tokens": 50}).startswith(short := reasoning(max_tokens=20))
    assert len(reasoning(thinking={"budget_tokens": 50})) > len(short)
    assert server.client().responses.create(model="toy", input="A", max_output_tokens=1).temperature == 0
    assert server.client().models.retrieve("toy").context_length == 5000
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long.*5000"):
        server.anthropic().messages.create(model="toy", messages=HELLO * 400, max_tokens=1)


@pytest.mark.slow
def test_adapters_are_served_by_name_and_follow_their_files(server, folder, law):
    def answer(name):
        status, reply = server.send({"model": name, "prompt": IDS, "max_tokens": 1, "logprobs": 3}, "/v1/completions")
        return sorted(reply["choices"][0]["logprobs"]["top_logprobs"][0].values())[::-1] if status == 200 else status

    base = likeliest(as_served())
    assert (answer("toy"), answer("law"), answer(str(folder / "law")), answer("../law")) == (base, law, 404, 404)
    changed = likeliest(save_adapter(folder / "law", 2))
    assert answer("toy") not in (law, changed)
    assert changed != law.expected
    shutil.copytree(folder / "law", folder / "tax")
    save_adapter(folder / "other", 0, vision=False)
    wait_until(lambda: "'other' is not served" in server.log.read_text() and answer("tax") != 404)
    assert (answer("toy"), answer("law"), answer("tax"), answer("other")) == (base, changed, changed, 404)

    (folder / "law" / "adapter_model.safetensors").write_bytes(b"half")
    shutil.rmtree(folder / "tax")
    wait_until(lambda: "'law' keeps its earlier weights" in server.log.read_text() and answer("tax") == 404)
    assert answer("law") == changed
    assert [x.id for x in server.client().models.list()] == ["toy", "law"]


@pytest.mark.slow
def test_sigterm_lets_a_reply_finish_and_takes_no_other(server):
    with server.connect() as late, server.chat(**ENDLESS) as endless:
        late.request(
            "POST",
            "/v1/chat/completions",
            body := json.dumps(ENDLESS | {"max_tokens": 30})[:-1],
            {**JSON, "Content-Length": len(body) + 1},
        )
        server.wait_for_queue(2)
        server.process.terminate()
        wait_until(lambda: server.send(path="/health")[1]["status"] == "stopping")
        assert server.send({"messages": HELLO})[0] == 503
        assert next(chunk for chunk in endless if chunk.choices[0].delta.content)
        endless.close()
        late.send(b"}")
        assert b'"completion_tokens": 30' in late.getresponse().read()
    assert server.process.wait(60) == 128 + signal.SIGTERM
    assert "Traceback" not in server.log.read_text()
