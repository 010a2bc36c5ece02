"""How a window of events goes through a model in training."""

from edgessm.models.tasks import Batch, Losses, TaskModel
from edgessm.nn import State, carry


class Pass:
    """In float32, all events at once. A subclass may put an engine's rounding in the way."""

    stepwise = False  # whether it takes events one at a time, and so needs many rows to be fast

    def __init__(self, model: TaskModel) -> None:
        self.model = model

    def start(self) -> State:
        """The state of streams that have seen nothing."""
        return State()

    def losses(self, batch: Batch, state: State) -> Losses:
        """Also advances `state`."""
        with carry(state):
            return self.model.losses(batch)

    def finish(self) -> None:
        """If training changed it, give the model the weights to be saved."""
