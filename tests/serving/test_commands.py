"""What `generate`, `chat` and `eval` do with a model's logits, and with their user's terminal."""

import http.server
import io
import json
import os
import pty
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model

from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.serving.servers import ENVIRONMENT, HELLO, giving, saying, wait_until

TOY = str(MODEL_FOLDER)


@pytest.fixture(params=["generate", "chat"])
def ask(request, monkeypatch, capsys):
    def run(*options, model=TOY):
        monkeypatch.setattr(sys, "stdin", io.StringIO("Hello"))
        main([request.param, str(model), *["Hello"] * (request.param == "generate"), *options])
        return capsys.readouterr()

    return run


def evenly(_, logits):
    """Over the 90 ids from 33 on, each of which is one character of ASCII."""
    return (
        torch.full_like(logits, -torch.inf).index_fill(-1, torch.arange(33, 123), 0)
        - torch.arange(logits.shape[-1]) / 1e3
    )


def test_a_command_with_no_temperature_samples_with_no_top_k(ask):
    torch.manual_seed(0)
    with giving(evenly):
        printed = ask("--thinking", "off", "--max-new-tokens", "130")
    assert len(set(printed.out.splitlines()[0])) > 55


def test_generate_has_room_to_finish(models, monkeypatch):
    def note(*_, max_new_tokens, **__):
        raise SystemExit(max_new_tokens)

    monkeypatch.setattr(type(models["k3"]), "generate", note)
    with pytest.raises(SystemExit, match="131072"):
        main(["generate", TOY, "Hello"])


def test_a_command_gives_an_error_for_nans(ask, folders, family):
    with giving(lambda _, logits: logits * torch.nan):
        printed = ask("--temperature", "0", "--max-new-tokens", "3", model=folders[family])
    assert "kimi-hf: The model's logits are NaN" in printed.err
    assert not printed.out.strip("> \n")


def test_a_replys_escape_codes_are_text(ask, requests_of):
    reply = "\x1b]0;a\x07<|close|>think<|sep|><|open|>response<|sep|>\x1b[2Jb\x9b\rc<|end_of_msg|>"
    with saying(requests_of["k3"].tokenizer.encode(reply)):
        printed = ask()
    assert r"\x1b]0;a\x07" in printed.out + printed.err
    assert r"\x1b[2Jb\x9b\rc" in printed.out


def test_an_errors_escape_codes_are_text(capsys):
    assert main(["generate", TOY, "Hello", "--image", "\x1b[2J.png"]) == 1
    with pytest.raises(SystemExit):
        main(["demo", "\x1b[2J"])
    assert capsys.readouterr().err.count(r"\x1b[2J") == 2


@pytest.mark.parametrize("command", [["serve", "--port", "0"], ["chat"], ["generate", "Hello"]], ids=lambda x: x[0])
def test_another_models_adapter_is_found_before_the_load(command, models, folders, tmp_path, monkeypatch, capsys):
    other = type(models["k25"]).from_pretrained(folders["k25"])
    get_peft_model(other, LoraConfig(target_modules=["o_proj"])).save_pretrained(tmp_path)
    monkeypatch.setattr(type(models["k3"]), "from_pretrained", lambda *_, **__: pytest.fail("It began to load"))
    assert main([command[0], TOY, *command[1:], "--adapter", str(tmp_path)]) == 1
    assert str(tmp_path) in capsys.readouterr().err


@pytest.fixture(scope="module")
def evaluated():
    from kimi_hf.cli.lm_eval_models import InProcess

    return InProcess(TOY)


def request_of(*arguments):
    return [SimpleNamespace(args=arguments)]


@pytest.mark.slow
def test_eval_gives_an_error_for_nans(evaluated):
    with giving(lambda _, logits: logits * torch.nan):
        for score, arguments in [
            (evaluated.loglikelihood, ("A red", " circle")),
            (evaluated.loglikelihood_rolling, ("A red circle",)),
            (evaluated.generate_until, ("A red", {"max_gen_toks": 2})),
            (evaluated.generate_until, (evaluated.apply_chat_template(HELLO), {"max_gen_toks": 2})),
        ]:
            with pytest.raises(RuntimeError, match="NaN"):
                score(request_of(*arguments))


@pytest.mark.slow
def test_eval_samples_with_no_top_k_and_cuts_no_prompt(evaluated, monkeypatch):
    torch.manual_seed(0)
    with giving(evenly):
        (text,) = evaluated.generate_until(request_of("A", {"max_gen_toks": 130, "temperature": 1.0}))
    assert len(set(text)) > 55
    lengths = []
    monkeypatch.setattr(evaluated, "_model_call", lambda x: lengths.append(x.shape[1]) or torch.zeros(*x.shape, 749))
    evaluated.loglikelihood(request_of("#" * 9000, "#"))
    evaluated.loglikelihood_rolling(request_of("#" * 9000))
    assert lengths == [9000, 8192, 8192]


class Answering(http.server.BaseHTTPRequestHandler):
    """It hangs up in the middle of its answer to "Break"."""

    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        self.server.asked.append([x["content"][0]["text"] if x["role"] == "user" else x["content"] for x in messages])
        self.send_response(200)
        self.end_headers()
        reason = None if self.server.asked[-1][-1] == "Break" else "stop"
        chunk = {"choices": [{"delta": {"content": "Half"}, "finish_reason": reason}]}
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def answering():
    with http.server.HTTPServer(("127.0.0.1", 0), Answering) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_half_an_answer_is_an_error_and_no_turn(answering, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Break\n  Again\n"))
    assert main(["chat", answering.url]) == 0
    assert "broke before the reply's end" in capsys.readouterr().err
    assert answering.asked == [["Break"], ["  Again"]]


@pytest.mark.slow
def test_pasted_lines_are_one_turn_as_they_were_pasted(answering):
    def type_at_the_prompt(keys):
        shown = b""
        while not shown.endswith(b"> "):
            shown += os.read(terminal, 4096)
        turns = len(answering.asked)
        os.write(terminal, keys.encode())
        wait_until(lambda: len(answering.asked) > turns)
        while b"Half" not in shown:
            shown += os.read(terminal, 1)
        return answering.asked[-1][-1]

    (terminal, other_end), code = pty.openpty(), "  if x:\n\n\treturn 1"
    streams, environment = dict.fromkeys(("stdin", "stdout", "stderr"), other_end), os.environ | ENVIRONMENT
    command = [sys.executable, "-m", "kimi_hf", "chat", answering.url]
    with subprocess.Popen(command, env=environment | {"TERM": "xterm"}, **streams) as chat:
        os.close(other_end)
        try:
            assert type_at_the_prompt(f"{code}\n") == code
            assert type_at_the_prompt(f"\x1b[200~{code}\x1b[201~\n") == code  # as a terminal marks a paste
        finally:
            chat.kill()
            os.close(terminal)
