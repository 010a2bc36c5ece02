"""What is left of an event by its age, as a table."""

from edgessm.bundle.policy import Forgetting
from edgessm.report.tables import Table

FORGETTING_NOTE = "What is left of an event, by its age in events:"


def forgetting_table(forgetting: Forgetting) -> Table:
    rows = [[name, *(f"{x:.0%}" for x in left)] for name, left in forgetting.left.items()]
    return Table(["state", *map(str, forgetting.ages)], rows)
