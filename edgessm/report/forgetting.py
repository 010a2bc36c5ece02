"""What is left of an event by its age, as a table."""

from edgessm.bundle.policy import Forgetting

FORGETTING_NOTE = "What is left of an event, by its age in events:"


def forgetting_cells(forgetting: Forgetting) -> tuple[list[str], list[list[str]]]:
    """The header and the rows."""
    rows = [[name, *(f"{x:.0%}" for x in left)] for name, left in forgetting.left.items()]
    return ["state", *map(str, forgetting.ages)], rows
