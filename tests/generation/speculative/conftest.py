import pytest
import torch

from kimi_hf import load_draft
from kimi_hf.models.dspark.proposer_dspark import DraftProposer
from tests.generation.speculative.plain_draft import PlainDraft
from tests.support import tiny_model


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def target():
    model = tiny_model()
    model.generation_config.suppress_tokens = [model.config.image_token_id]
    return model


@pytest.fixture(scope="session")
def drafts(tmp_path_factory):
    return {kind: load_draft(PlainDraft(kind).save(tmp_path_factory.mktemp(kind))) for kind in ("mla", "gqa")}


@pytest.fixture
def proposals(monkeypatch):
    """(the sequence so far, the draft's guesses) for each step."""
    made, propose = [], DraftProposer.propose

    def watched(self, ids, mask):
        guesses, scores = propose(self, ids, mask)
        made.append((ids[0], guesses[0].tolist()))
        return guesses, scores

    monkeypatch.setattr(DraftProposer, "propose", watched)
    return made
