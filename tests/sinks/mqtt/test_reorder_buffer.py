"""Ordering, holes and state transitions of the reorder buffer, without a broker."""

from hypothesis import given
from hypothesis import strategies as st

from streamer.sinks.mqtt.protocol import Status
from streamer.sinks.mqtt.reorder_buffer import Hole, ReorderBuffer
from tests.sinks.mqtt.helpers import create_act


def create_status(run="r", state="live", last_seq=0):
    return Status(meeting="standup", run=run, state=state, last_seq=last_seq)


@given(st.permutations([*range(1, 9), 2, 5, 8]))
def test_acts_are_released_once_and_in_order(seqs):
    buffer = ReorderBuffer(0, "r", skip_ended=False)
    released = [act.seq for seq in seqs for act in buffer.process_event(create_act(seq))]
    assert released == list(range(1, 9))
    assert not buffer.needs_history


def test_skip_missing_acts_returns_hole_then_buffered_acts():
    buffer = ReorderBuffer(0, "r", skip_ended=False)
    assert buffer.process_event(create_act(3)) == []
    assert buffer.skip_missing_acts() == [Hole(1, 2), create_act(3)]
    assert buffer.skip_missing_acts() == [Hole(4, None)]


def test_stale_run_is_requested_again_only_after_its_status_changes():
    buffer, ended = ReorderBuffer(0, None, skip_ended=False), create_status(state="ended")
    buffer.process_status(ended, is_retained=True)
    assert buffer.needs_history and not (buffer.is_confirmed or buffer.is_complete)
    buffer.mark_stale()
    buffer.process_status(ended, is_retained=True)
    assert not buffer.needs_history
    buffer.process_status(create_status(), is_retained=True)
    assert buffer.needs_history and not buffer.is_confirmed
    buffer.process_status(ended, is_retained=False)
    assert buffer.is_complete


def test_new_run_is_adopted_only_before_first_act():
    buffer = ReorderBuffer(0, None, skip_ended=False)
    for run in ("old", "r"):
        buffer.process_status(create_status(run), is_retained=False)
    assert buffer.process_event(create_act(1)) == [create_act(1)]
    buffer.process_status(create_status("new"), is_retained=False)
    assert (buffer.run, buffer.needs_history) == ("r", True)
    buffer.process_status(create_status(last_seq=1), is_retained=False)
    assert not buffer.needs_history
