"""Dialogue act tag sets, and label predicates that apply across them."""

from msgspec import Struct


class TagSet(Struct, frozen=True):
    name: str
    labels: tuple[str, ...]


MRDA = TagSet("mrda", ("statement", "question", "backchannel", "floor_grabber", "disruption"))
AMI = TagSet(
    "ami",
    (
        "inform",
        "backchannel",
        "assess",
        "fragment",
        "suggest",
        "stall",
        "elicit_inform",
        "comment_understanding",
        "other",
        "be_positive",
        "elicit_assessment",
        "offer",
        "elicit_offer_or_suggestion",
        "elicit_comment_understanding",
        "be_negative",
    ),
)


def is_question(label: str) -> bool:
    return label == "question" or label.startswith("elicit_")


def is_unfinished(label: str) -> bool:
    return label in ("disruption", "fragment", "floor_grabber", "stall")


def is_backchannel(label: str) -> bool:
    return label == "backchannel"


def is_proposal(label: str) -> bool:
    return label in ("suggest", "offer")


def has_content(label: str) -> bool:
    return not is_backchannel(label) and not is_unfinished(label)
