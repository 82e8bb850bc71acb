"""Long texts are cut before they are tokenized, and must get the tokens that the whole text would."""

import random

import pytest
from tokenizers import Tokenizer as Library
from tokenizers import models, pre_tokenizers, processors, trainers

import trtfuse
from tests.support import repositories
from trtfuse.errors import InvalidInput
from trtfuse.text import long_texts
from trtfuse.text.sentences import SENTENCES
from trtfuse.text.spec import Chat, Mode, TextSpec
from trtfuse.text.tokenizing import Tokenizer

SPECIAL = {"vocab_size": 300, "special_tokens": ["[UNK]", "[CLS]", "[SEP]"], "show_progress": False}
KINDS = {
    "wordpiece": lambda: (models.WordPiece(), pre_tokenizers.BertPreTokenizer(), trainers.WordPieceTrainer(**SPECIAL)),
    "bpe": lambda: (models.BPE(unk_token="[UNK]"), pre_tokenizers.ByteLevel(), trainers.BpeTrainer(**SPECIAL)),
    "bpe without words": lambda: (models.BPE(unk_token="[UNK]"), None, trainers.BpeTrainer(**SPECIAL)),
    "unigram": lambda: (
        models.Unigram(),
        pre_tokenizers.Metaspace(),
        trainers.UnigramTrainer(unk_token="[UNK]", **SPECIAL),
    ),
}
PIECES = [*SENTENCES, " " * 700, "a" * 701, "雨" * 300, "1" * 499, "\n" * 50]


def trained(kind):
    model, splitter, trainer = KINDS[kind]()
    made = Library(model)
    made.pre_tokenizer = splitter
    made.train_from_iterator([*SENTENCES, "aaa aaaaa aa 111 11"] * 3, trainer)
    marks = [("[CLS]", 1), ("[SEP]", 2)]
    made.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", marks)
    return made


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_long_text_or_pair_gets_the_librarys_tokens(kind, side, monkeypatch):
    monkeypatch.setattr(long_texts, "_MARGIN", 110)  # shorter texts then reach every path
    monkeypatch.setattr(long_texts, "_CHARACTERS_A_TOKEN", 2)
    library, rng = trained(kind), random.Random(0)
    ours = Tokenizer(TextSpec(library.to_str(), 64, truncates_on_left=side == "left"), None)
    library.enable_truncation(64, direction=side)

    def text():
        return "".join(rng.choices(PIECES, k=rng.randint(1, 7)))

    same = text() + SENTENCES[-1]
    for item in [*(text() for _ in range(12)), *((text(), text()) for _ in range(12)), (same, same), ("", same * 3)]:
        (got,), (want,) = ours.encode([item]), library.encode_batch_fast([item])
        assert (got.ids, got.type_ids) == (want.ids, want.type_ids)


def test_only_the_start_of_a_huge_text_is_tokenized():
    kept = long_texts.Shortener(trained("wordpiece"), keeps_end=False)
    huge = SENTENCES[-1] * 30_000
    assert len(kept.text(huge, 512)) < 30_000
    assert sum(map(len, kept.pair(("a query", huge), 512))) < 30_000


def test_two_long_texts_leave_no_product_of_their_pieces():
    pair = (SENTENCES[-1] * 20, SENTENCES[-1] * 21)
    assert len(long_texts.truncated_pair(trained("wordpiece"), pair, 64, keeps_end=False).overflowing) <= 4


def test_a_text_stays_text_in_a_chat_template_and_the_template_stays_in_its_sandbox():
    library = trained("bpe")

    def encode(template, text):
        return Tokenizer(TextSpec(library.to_str(), chat=Chat(template, {})), None).encode([text])[0].ids

    template = "{% generation %}{{ messages[0].content | trim }}{% endgeneration %}"
    assert encode(template, " {{ 6 * 7 }} ") == library.encode("{{ 6 * 7 }}", add_special_tokens=False).ids
    with pytest.raises(trtfuse.Error, match=r"chat template failed: .*unsafe"):
        encode("{{ messages.__class__.__mro__ }}", "a")


def test_a_mode_cuts_at_its_own_limit_and_never_short_of_it_unasked():
    modes = {"query": Mode(max_length=5), "document": Mode(max_length=20)}
    spec = TextSpec(repositories.tokenizer().to_str(), refuses_longer=True, modes=modes)
    assert len(Tokenizer(spec, 10, mode="query").encode(["w9 " * 15])[0].ids) == 5
    with pytest.raises(InvalidInput, match="has over 10 tokens"):
        Tokenizer(spec, 10, mode="document").encode(["w9 " * 15])


@pytest.mark.parametrize(
    ("ids", "right", "left"),
    [
        ([2, 7, 8, 3], [2, 7, 8, 3], [2, 7, 8, 3]),
        ([2, 7, 8, 9, 3], [2, 7, 8, 3], [2, 8, 9, 3]),
        ([7, 8, 9, 10, 3], [7, 8, 9, 3], [8, 9, 10, 3]),
        ([7, 8, 9, 10, 11], [7, 8, 9, 10], [8, 9, 10, 11]),
    ],
)
def test_given_ids_are_cut_between_the_special_tokens_that_they_have(ids, right, left):
    for on_left, wanted in ((False, right), (True, left)):
        spec = TextSpec(repositories.tokenizer().to_str(), max_length=4, truncates_on_left=on_left)
        assert Tokenizer(spec, None).from_ids(ids).ids == wanted
