"""Find texts that occur in two splits, and so inflate the scores of one."""

import logging

from .data import Example, hash_examples
from .tasks.base import drop_labels

logger = logging.getLogger(__name__)

MAX_SILENT_FRACTION = 0.01


def hash_inputs(examples: list[Example]) -> list[str]:
    return [hash_examples([drop_labels(example)]) for example in examples]


def report_overlap(scored: list[Example], scored_name: str, trained_hashes: set[str], trained_name: str) -> int:
    """Return the number of `scored` inputs in `trained_hashes`, with a warning above `MAX_SILENT_FRACTION`."""
    count = sum(input_hash in trained_hashes for input_hash in hash_inputs(scored))
    if count > MAX_SILENT_FRACTION * len(scored):
        logger.warning("%d of the %d texts in %s also occur in %s.", count, len(scored), scored_name, trained_name)
    return count
