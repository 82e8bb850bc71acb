import pytest

from tests.support.repositories import LIMIT
from tests.support.servers.client import answer, post


@pytest.fixture
def server(served):
    return served("embedder")


def test_tokens_have_their_places_in_bytes(server):
    assert answer(server, "/tokenize", inputs="é 🙂 what") == [
        [
            {"id": 2, "text": "[CLS]", "special": True, "start": None, "stop": None},
            {"id": 4, "text": "é", "special": False, "start": 0, "stop": 2},
            {"id": 6, "text": "🙂", "special": False, "start": 3, "stop": 7},
            {"id": 1, "text": "what", "special": False, "start": 8, "stop": 12},
            {"id": 3, "text": "[SEP]", "special": True, "start": None, "stop": None},
        ]
    ]


def test_a_prompt_counts_and_nothing_is_cut(server):
    found = answer(server, "/tokenize", inputs=["w9", "w8 " * LIMIT], add_special_tokens=False, prompt_name="query")
    assert [[token["id"] for token in own] for own in found] == [[20, 9], [20] + [8] * LIMIT]
    assert found[0][1]["start"] == len("w20 ")


def test_decode_takes_a_list_or_lists_and_may_keep_special_tokens(served):
    server = served("generator")
    ids = [token["id"] for token in answer(server, "/tokenize", inputs="buy a stamp")[0]]
    assert answer(server, "/decode", ids=ids) == ["buy a stamp"]
    assert answer(server, "/decode", ids=[ids, ids[-1:]], skip_special_tokens=False) == ["buy a stamp</s>", "</s>"]


def test_ids_that_cannot_be_decoded_are_refused(server):
    assert post(server, "/decode", {"ids": []}).is_refusal(400, "Empty", "ids")
    assert post(server, "/decode", {"ids": [9, [9]]}).is_refusal(422, "Validation", "mixes")
    for number in (-1, 2**32):
        assert post(server, "/decode", {"ids": [number]}).is_refusal(422, "Validation", "ids[0]")
