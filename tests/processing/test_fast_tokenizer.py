"""The tokenizer on the `tokenizers` library, against Moonshot's way of encoding with tiktoken."""

import pickle
import random
import re
import sys
import unicodedata

import pytest
import tiktoken
from tokenizers.decoders import DecodeStream

from kimi_hf.processing.vocabulary import PRE_TOKENIZER_PATTERN, read_ranks
from tests.processing.samples import HOSTILE

# Latin, Greek, Cyrillic, Arabic, Devanagari, Thai, kana, Han in two planes, Hangul, marks, emoji, controls and spaces.
BLOCKS = [(0x20, 0x24F), (0x370, 0x52F), (0x600, 0x6FF), (0x900, 0x97F), (0xE00, 0xE7F), (0x3000, 0x30FF)]
BLOCKS += [(0x4E00, 0x9FFF), (0x20000, 0x2A6DF), (0xAC00, 0xD7A3), (0x300, 0x36F), (0x1F300, 0x1FAFF), (0, 0x20)]
BLOCKS += [(0x2000, 0x206F), (0xFF00, 0xFFEF)]
PIECES = [
    " ",
    "\n",
    "\t",
    "\r\n",
    "0",
    "7",
    "٣",
    "a",
    "A",
    "'s",
    "'LL",
    "!",
    "<|open|>",
    "[EOS]",
    "\x1c",
    "\u3000",
    "中",
]


@pytest.fixture(params=["small", "release"])
def pair(request):
    """Ours, and a function that encodes as Moonshot's tokenizer does."""
    if request.param == "small":
        tokenizer, file = request.getfixturevalue("tokenizer"), request.getfixturevalue("vocab_file")
    else:
        tokenizer = request.getfixturevalue("release_processor").tokenizer
        file = request.getfixturevalue("release_folder") / "tiktoken.model"
    specials = {token.content: index for index, token in tokenizer.added_tokens_decoder.items()}
    bpe = tiktoken.Encoding(
        "k3", pat_str=PRE_TOKENIZER_PATTERN, mergeable_ranks=read_ranks(file), special_tokens=specials
    )

    def moonshots(text):
        windows = (text[at : at + 400_000] for at in range(0, len(text), 400_000))
        return [
            index for window in windows for part in cut(window) for index in bpe.encode(part, allowed_special="all")
        ]

    return tokenizer, moonshots


def cut(text):
    """After each 25,000 characters that are all spaces, or all not."""
    start = run = 0
    for at, character in enumerate(text):
        run = run + 1 if at and character.isspace() == text[at - 1].isspace() else 1
        if run > 25_000:
            yield text[start:at]
            start, run = at, 1
    yield text[start:]


def random_text(rng, longest_run):
    def word():
        return "".join(chr(rng.randint(*block)) for block in [rng.choice(BLOCKS)] for _ in range(rng.randint(1, 9)))

    def run():
        return rng.choice(PIECES) * rng.choice([1, 1, 2, 3, rng.randint(1, longest_run)])

    return "".join(rng.choice([word, run])() for _ in range(rng.randint(1, 30)))


def test_random_text_in_many_scripts(pair):
    (tokenizer, moonshots), rng = pair, random.Random(0)
    texts = [random_text(rng, 300) for _ in range(1500)]
    assert tokenizer(texts).input_ids == list(map(moonshots, texts))
    assert all(tokenizer.decode(moonshots(text)) == text for text in texts[:200])


def test_every_character_is_split_alike(pair):
    tokenizer, moonshots = pair
    characters = (chr(x) for x in range(sys.maxunicode + 1) if unicodedata.category(chr(x)) not in ("Cs", "Co", "Cn"))
    texts = [f"a{x}B {x}{x}1'{x}" for x in characters]
    texts = ["\n".join(texts[at : at + 500]) for at in range(0, len(texts), 500)]
    assert tokenizer(texts).input_ids == list(map(moonshots, texts))


@pytest.mark.parametrize("piece", [" ", "1", "\n", "中", "a ", "<|open|>"])
def test_long_runs_are_cut_where_moonshot_cuts_them(piece, pair):
    tokenizer, moonshots = pair
    text = "x" + piece * (200_001 if piece == "a " else 25_002) + "y"
    encoded = tokenizer(text, return_offsets_mapping=True)
    assert encoded.input_ids == moonshots(text)
    assert encoded.offset_mapping[-1][1] == len(text)


def test_a_rendered_chat_has_offsets_and_words_and_its_text_stays_text(tokenizer):
    messages = [{"role": "user", "content": f"{HOSTILE} the cat"}]
    text, ids = (
        tokenizer.apply_chat_template(messages, tokenize=False),
        tokenizer.apply_chat_template(messages).input_ids,
    )
    encoded = tokenizer([text, "the"], padding=True, padding_side="left", return_offsets_mapping=True)
    assert encoded.input_ids[0] == ids != tokenizer.encode(str.__str__(text))
    assert encoded.input_ids[1] == [tokenizer.pad_token_id] * (len(ids) - len(the := tokenizer.encode("the"))) + the
    spans = dict.fromkeys(encoded.offset_mapping[0])
    assert "".join(text[start:end] for start, end in spans) == text
    assert list(dict.fromkeys(encoded.word_ids(0))) == list(range(encoded.word_ids(0)[-1] + 1))
    assert text[slice(*encoded.word_to_chars(0, encoded.char_to_word(0, text.index(" cat"))))] == " cat"
    assert tokenizer(text, truncation=True, max_length=5).input_ids == ids[:5]


def test_the_backend_streams_and_the_tokenizer_pickles(tokenizer):
    ids, stream = tokenizer.encode(text := "你好 <|open|>the cat"), DecodeStream(skip_special_tokens=False)
    assert tokenizer.is_fast
    assert tokenizer.backend_tokenizer.encode(text).ids == ids == pickle.loads(pickle.dumps(tokenizer)).encode(text)
    assert "".join(stream.step(tokenizer.backend_tokenizer, index) or "" for index in ids) == text
    plain = tokenizer.encode(text, split_special_tokens=True)
    assert not re.search(r"<\|open\|>", " ".join(tokenizer.convert_ids_to_tokens(plain)))
