import pytest

from tests.support.checkpoints import assert_same_results
from tests.support.servers.client import answer, post
from tests.support.servers.models import LABELS, session_of


@pytest.fixture
def server(served):
    return served("classifier")


def classify(*texts):
    return session_of("classifier").classify(texts)


@pytest.mark.parametrize("path", ["/predict", "/"])
def test_two_texts_are_a_pair_and_lists_are_a_batch(server, path):
    for inputs, meant in (("w9", "w9"), (["w9"], "w9"), (["w9", "w8 w7"], ("w9", "w8 w7"))):
        assert_same_results([answer(server, path, inputs=inputs)], classify(meant))
    assert_same_results(answer(server, path, inputs=[["w9"], ["w8", "w7"]]), classify("w9", ("w8", "w7")))
    assert_same_results(answer(server, path, inputs=[["w9"]]), classify("w9"))


def test_raw_scores_are_the_logits_best_first(server):
    (logits,) = session_of("classifier").score([("w9", "w8")]).tolist()
    wanted = [{"label": label, "score": logit} for logit, label in sorted(zip(logits, LABELS), reverse=True)]
    assert_same_results([answer(server, "/predict", inputs=["w9", "w8"], raw_scores=True)], [wanted])
    assert_same_results(answer(server, "/", inputs=["w9", "w8"], parameters={"function_to_apply": "none"}), [wanted])


def test_the_pipelines_parameters_get_a_nested_reply(server):
    assert_same_results(answer(server, "/", inputs="w9", parameters={"top_k": 2}), [classify("w9")[0][:2]])


def test_one_label_gets_a_sigmoid(served):
    wanted = session_of("reranker").classify([("w9", "w19 w22")])
    assert 0.1 < wanted[0][0]["score"] < 0.9
    assert_same_results([answer(served("reranker"), "/predict", inputs=["w9", "w19 w22"])], wanted)


def test_logits_with_no_names_are_numbered(served):
    wanted = [one | {"label": f"LABEL_{LABELS.index(one['label'])}"} for one in classify("w9")[0]]
    assert_same_results([answer(served("unnamed"), "/predict", inputs="w9")], [wanted])


def test_the_default_prompt_goes_in_front(served):
    found = answer(served("classifier", default_prompt="w20 "), "/predict", inputs="w9")
    assert_same_results([found], classify("w20 w9"))


@pytest.mark.parametrize("inputs", [["w7", "w8", "w9"], [["w7", "w8", "w9"]], ["w7", ["w8"]], [["w7"], "w8"]])
def test_any_other_list_is_refused_with_an_example(server, inputs):
    assert post(server, "/predict", {"inputs": inputs}).is_refusal(422, "Validation", '[["a"], ["b"]]')


@pytest.mark.parametrize("inputs", ["", [], [[]], [["w9"], [""]]])
def test_an_empty_input_is_refused(server, inputs):
    assert post(server, "/predict", {"inputs": inputs}).is_refusal(400, "Empty")
