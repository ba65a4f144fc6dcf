"""A synthetic stand-up meeting with an entry for every section of the minutes."""

import re

from tests.exports.meetings import create_act

SCRIPT = [
    ("ana", "elicit_inform", "Where are we with the database migration?"),
    ("ben", "inform", "The staging migration finished last night, but two indexes are missing."),
    ("ana", "backchannel", "Mm-hmm."),
    ("ben", "inform", "Um, I'll I'll send the report to the team on Thursday."),
    (
        "cleo",
        "statement",
        "Our biggest customer has complained about the price of the new product.",
    ),
    ("ben", "stall", "Uh,"),
    ("ana", "suggest", "Maybe we should move the release and lower the price."),
    ("cleo", "assess", "That's a good idea."),
    ("ana", "elicit_inform", "And what should we tell the sales team?"),
]


def map_to_mrda(label):
    same = {"elicit_inform": "question", "backchannel": "backchannel", "stall": "floor_grabber"}
    return same.get(label, "statement")


def create_standup(speaker=str, label=map_to_mrda, text=str, times=1):
    acts, start = [], 0.0
    for seq, (speaker_name, kind, utterance) in enumerate(SCRIPT * times, 1):
        acts.append(create_act(seq, speaker(speaker_name), label(kind), text(utterance), start))
        start = acts[-1].end + 0.4
    return acts


def strip_punctuation(text):
    return re.sub("[.,?]", "", text.lower())


VARIANTS = {
    "punctuated": {},
    "bare words": {"text": strip_punctuation},
    "ami": {"label": str},
    "own labels": {"label": "my {}".format},
    "one voice": {"speaker": lambda _: "room"},
}
