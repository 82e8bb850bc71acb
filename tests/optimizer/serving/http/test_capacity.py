import pytest

from trtfuse.serving.http.capacity import Capacity, Share
from trtfuse.serving.http.options import ServerOptions
from trtfuse.serving.http.refusals import Refusal


@pytest.mark.parametrize(("take", "large", "small"), [(Share.take_inputs, 2048, 32), (Share.take_memory, 2**28, 2**20)])
def test_large_requests_leave_room_for_small_ones(take, large, small):
    capacity = Capacity(ServerOptions(model_id="any"))
    with pytest.raises(Refusal) as refused:
        for _ in range(4):  # these would fill it exactly
            take(Share(capacity), large)
    assert refused.value.status == 429
    take(Share(capacity), small)


def test_an_idle_server_takes_a_request_of_its_whole_limit():
    capacity = Capacity(ServerOptions(model_id="any", max_concurrent_requests=512))
    with Share(capacity) as share:
        share.take_inputs(512)
        assert capacity.inputs == 512
    assert capacity.inputs == 0
