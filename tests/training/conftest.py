import pytest

from kimi_hf import KimiK3ForConditionalGeneration, KimiK3Processor
from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.training.samples import record, write_lines

QUICK = "--use_cpu", "--bf16", "false", "--dtype", "float32", "--max_steps", "1"


@pytest.fixture(scope="session")
def processor():
    return KimiK3Processor.from_pretrained(MODEL_FOLDER)


@pytest.fixture
def finetune(tmp_path, monkeypatch, capsys):
    """The command, in a folder with train.jsonl. Returns its status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "train.jsonl", [record(), record(answer="No.")])

    def run(*words, model=MODEL_FOLDER, file="train.jsonl", out="out", loads=True):
        files = file if isinstance(file, list) else [file]
        words = "--model", model, "--train_file", *files, "--output_dir", out, *QUICK, *words
        with monkeypatch.context() as patch:
            if not loads:
                patch.setattr(KimiK3ForConditionalGeneration, "from_pretrained", lambda *_, **__: pytest.fail("loaded"))
            try:
                status = main(["finetune", *map(str, words)])
            except SystemExit as stop:
                status = stop.code
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def refused(finetune, tmp_path):
    """Returns the error of a command that must end before the load, and change no file."""

    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def run(*words, **names):
        before = files()
        status, printed = finetune(*words, **names, loads=False)
        assert (status, files()) == (1, before), printed
        return printed[printed.index("kimi-hf: ") :]

    return run


@pytest.fixture(scope="package", autouse=True)
def offline():
    """TRL reports each trainer that is made to the Hub."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
            patch.setenv(name, "1")
            patch.setattr(f"huggingface_hub.constants.{name}", True)
        yield
