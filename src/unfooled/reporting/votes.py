"""A picture of the kernel vote on one image."""

from collections import Counter

from unfooled.defenses import Explanation
from unfooled.reporting.figures import image_grid, magnification
from unfooled.reporting.wording import class_name

MOST_COPIES = 20


def vote_picture(explanation: Explanation) -> bytes:
    """Draw the kernel vote on one image: each copy, the sample that it was moved toward, and its vote.

    Of more than 20 copies, the first 20 are shown.

    Args:
        explanation: What `KernelVote.explain` returned for the image.

    Returns:
        The bytes of a PNG file.
    """
    vote, ballots = explanation, explanation.ballots.tolist()
    count = min(len(ballots), MOST_COPIES)

    def name(index: int) -> str:
        return class_name(vote.class_names, index).partition(",")[0][:16]

    changes = vote.copies[:count] - vote.smoothed
    scale = magnification(changes)
    samples = [(vote.samples[k], f"Sample of\n{name(k)}") for k in range(count)]
    copies = [(vote.copies[k], f"Copy votes\n{name(ballots[k])}") for k in range(count)]
    original, smoothed = (vote.image, f"Input, seen as\n{name(vote.bare_answer)}"), (vote.smoothed, "Smoothed")
    magnified = [(0.5 + scale * change, f"Change × {scale:.3g}") for change in changes]
    against = Counter(ballot for ballot in ballots if ballot != vote.bare_answer)
    if vote.answer != vote.bare_answer:
        outcome = f"{against[vote.answer]} of {len(ballots)} copies overrule {name(vote.bare_answer)}"
    elif not against:
        outcome = f"all {len(ballots)} copies agree"
    else:
        outcome = f"at most {max(against.values())} of {len(ballots)} copies agree on another label"
    title = f"The answer is {name(vote.answer)}: {outcome}, and the quorum is {vote.quorum}"
    return image_grid(title, [[original, *samples], [smoothed, *copies], [None, *magnified]])
