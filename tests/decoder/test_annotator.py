"""The bundled annotator's predictions and state."""

import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from streamer.core.errors import StreamerError
from streamer.core.events import encode_json, event_decoder
from streamer.decoder.annotator_features import is_task_statement, tokenize_words
from streamer.model_store.loading import create_annotator, load_annotator_network
from tests.exports.meetings import create_act
from tests.standup import VARIANTS, create_standup


def annotate_acts(acts):
    return list(map(create_annotator().annotate, acts))


@pytest.mark.parametrize("variant", VARIANTS)
def test_annotator_ranks_importance_and_links_replies(variant):
    acts = annotate_acts(create_standup(**VARIANTS[variant]))
    assert min(acts[index].importance for index in (3, 4, 6)) > max(
        acts[index].importance for index in (2, 5, 7)
    )
    assert [acts[index].replies_to for index in (0, 1, 7)] == [None, 1, 7]


def test_annotations_do_not_depend_on_speaker_names_or_commit_times():
    published = annotate_acts(create_standup(times=3))
    renamed = [replace(a, speaker=a.speaker[::-1], committed_at=0, confidence=1) for a in published]
    assert [(a.importance, a.replies_to) for a in annotate_acts(renamed)] == [
        (a.importance, a.replies_to) for a in published
    ]


def test_memory_is_bounded_for_unlimited_words_and_speakers():
    annotator, sizes = create_annotator(), []
    for seq in range(1000, 2000):
        annotator.annotate(
            create_act(seq, f"speaker-{seq}", "statement", f"word{seq} again", 2 * seq)
        )
        if seq in (1299, 1999):
            sizes.append(len(pickle.dumps(annotator)))
    assert sizes[1] < sizes[0] + 200


@given(
    st.lists(
        st.tuples(st.text(max_size=2), st.text(max_size=40), st.floats(0, 1e7), st.floats(0, 1e7)),
        max_size=20,
    )
)
def test_any_act_gets_valid_annotations(rows):
    acts = [
        replace(create_standup()[0], seq=seq, speaker=speaker, text=text, start=start, end=end)
        for seq, (speaker, text, start, end) in enumerate(rows, 1)
    ]
    for annotated in annotate_acts(acts):
        assert event_decoder.decode(encode_json(annotated)) == annotated
        assert (annotated.replies_to or 0) < annotated.seq


@pytest.mark.parametrize(
    ("text", "is_task"),
    [
        ("I\u2019ll fix the indexes.", True),
        ("can you talk to legal", True),
        ("Ben is going to book the room.", True),
        ("Please have it ready by Monday.", True),
        ("I'm going to get a coffee.", False),
        ("It will send a signal.", False),
        ("We'll see on Monday.", False),
        ("I won't send it.", False),
        ("I sent it on Monday.", False),
    ],
)
def test_is_task_statement_matches_commitments_and_requests(text, is_task):
    assert is_task_statement(tokenize_words(text.split())) == is_task


def test_invalid_network_file_is_rejected(tmp_path):
    (tmp_path / "network.npz").write_text("nothing")
    with pytest.raises(StreamerError, match="train minutes"):
        load_annotator_network(tmp_path / "network.npz")
