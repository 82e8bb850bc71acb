import shutil

import numpy as np
import pytest

import trtfuse
from tests.support.checkpoints import LIMIT, SENTENCE, TEXTS, assert_same_results, exporting_in_process
from tests.support.repositories import fix_sizes
from trtfuse.runtime.tasks.answer import best_span
from trtfuse.text.spec import TextSpec
from trtfuse.text.windows import Window

pytestmark = pytest.mark.filterwarnings("ignore")
transformers = pytest.importorskip("transformers")

PAIRS = [(question, context) for question in ("", "Where is the pier?", "明天 [SEP] 🙂") for context in TEXTS]


@pytest.fixture(scope="module")
def folder(exported):
    return exported("BertForQuestionAnswering")


@pytest.fixture(scope="module")
def session(folder):
    with exporting_in_process():
        result = trtfuse.optimize(folder)
    assert result.report.verification.library.output == "start_logits and end_logits"
    return trtfuse.load(result)


def test_the_answer_is_the_best_of_all_spans_in_all_windows(folder, session):
    from tests.support.checkpoints.spans import best_span

    model = transformers.AutoModelForQuestionAnswering.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    wanted = [best_span(model, tokenizer, *pair, stride=7) for pair in PAIRS]
    assert max(one["start"] for one in wanted) > 2 * len(SENTENCE)  # past the first window
    padded = trtfuse.load(trtfuse.optimize(folder / "model.onnx", verify=False))
    for one in (session, padded):
        assert_same_results([one.answer(PAIRS, stride=7)], [wanted])


def test_a_static_export_reads_windows_of_its_own_length(folder, session, tmp_path):
    fix_sizes(shutil.copytree(folder, tmp_path / "m") / "model.onnx", batch=3, seq=LIMIT)
    static = trtfuse.load(trtfuse.optimize(tmp_path / "m/model.onnx", verify=False))
    assert_same_results([static.answer(PAIRS)], [session.answer(PAIRS)])


def test_an_empty_context_has_an_empty_answer(session):
    assert session.answer([("Where?", " ")]) == [{"answer": "", "score": 0.0, "start": 0, "end": 0}]


def test_a_question_that_leaves_no_room_is_refused_only_if_the_context_needs_it(session):
    question = "where " * 34
    assert session.answer([(question, "tide")])[0]["answer"] == "tide"
    with pytest.raises(trtfuse.InvalidInput, match=r"the question that starts 'where .* 37 of the model's 40"):
        session.answer([(question, SENTENCE)])
    with pytest.raises(trtfuse.InvalidInput, match=r"pairs\[0\] must be two texts, such as \(question, context\)"):
        session.answer(["Where?", SENTENCE])


@pytest.mark.parametrize(
    ("starts", "ends", "span"),
    [
        ({1: 9, 5: 1}, {2: 9, 6: 1}, (5, 6)),  # the question would win
        ({0: 9, 5: 1}, {0: 9, 6: 1}, (5, 6)),  # or no answer
        ({5: 1, 44: 9}, {6: 1, 44: 9}, (5, 6)),  # or the last separator
        ({9: 5, 5: 1}, {6: 6}, (5, 6)),  # an end before its start
        ({5: 9}, {34: 1, 35: 8}, (5, 34)),  # 31 tokens
    ],
)
def test_a_span_is_in_the_context_in_order_and_of_30_tokens_at_most(starts, ends, span):
    offsets = np.array([(2 * index, 2 * index + 2) for index in range(40)])  # each token has a space in front
    window = Window([0] * 45, [0] * 45, text=" x" * 40, first=4, offsets=offsets)
    logits = [np.array([own.get(index, 0) for index in range(45)], np.float32) for own in (starts, ends)]
    found = best_span(TextSpec(tokenizer=""), window, *logits)
    assert (found["start"], found["end"]) == (2 * (span[0] - 4) + 1, 2 * (span[1] - 4) + 2)
    assert found["answer"] == window.text[found["start"] : found["end"]]
