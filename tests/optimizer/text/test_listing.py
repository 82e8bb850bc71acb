from dataclasses import replace

from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.repositories import tokenizer
from trtfuse.text.listing import TokenLister
from trtfuse.text.spec import Chat, TextSpec

SPEC = TextSpec(tokenizer().to_str(), max_length=4)


def test_the_tokens_of_one_character_each_have_all_of_its_bytes():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    by_bytes = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    by_bytes.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    (found,) = TokenLister(TextSpec(by_bytes.to_str())).tokens(["éb"], "a", adds_special=True)
    places = [(token["text"], token["start"], token["stop"]) for token in found]
    assert places == [("a", 0, 1), ("é", 1, 3), ("é", 1, 3), ("b", 3, 4)]


def test_a_chat_template_takes_the_place_of_special_tokens():
    lister = TokenLister(replace(SPEC, chat=Chat("w7 {{ messages[-1].content }} w8", {})))
    for adds_special, ids in ((True, [7, 9, 8]), (False, [9])):
        assert [token["id"] for token in lister.tokens(["w9"], "", adds_special)[0]] == ids


def test_first_tokens_end_where_the_last_one_does():
    texts = ["é  雨 🙂 w9 w8 w7", " w9 ", ""]
    assert TokenLister(SPEC).first_tokens(texts, 5) == ["é  雨 🙂 w9 w8", " w9 ", ""]
