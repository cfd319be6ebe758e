"""Where a loader stands: which epoch comes next, and how far the trainer has got in the latest."""

from shardflow.dataloader2.iterator import EpochIterator
from shardflow.engine.epoch import Epoch
from shardflow.engine.state import State
from shardflow.errors import whole


class Bookmark:
    def __init__(self, seed: int) -> None:
        self.seed, self.next_epoch = seed, 0
        self.latest: Epoch | None = None
        self._loaded: State | None = None
        self._is_inside_epoch = False
        self._trainer_reads_ahead, self._first_step = False, 0
        self._before_last_step: State | None = None

    @property
    def resumed(self) -> State | None:
        """The loaded state, if the next epoch is the one that it was saved in."""
        return self._loaded if self._loaded and self._loaded.epoch == self.next_epoch else None

    @property
    def current(self) -> Epoch | None:
        """The latest epoch, finished or not, unless another has been chosen since."""
        return self.latest if self._is_inside_epoch else None

    def state(self) -> State | None:
        """None at the plain start of the next epoch."""
        if (epoch := self.current) and not epoch.is_finished:
            return self._before_last_step or epoch.state()
        return self.resumed

    def set_epoch(self, epoch: int) -> None:
        self.next_epoch, self._is_inside_epoch = whole("epoch", epoch, 0), False

    def restart(self, epoch: int) -> None:
        """`set_epoch`, from its start even if a position in it was loaded."""
        self._loaded = None
        self.set_epoch(epoch)

    def reseed(self, seed: int) -> None:
        if not (self._loaded and self._loaded.seed == seed):
            self.seed = seed
            self.restart(0)

    def load(self, state: State) -> None:
        self.seed, self._loaded = state.seed, state
        self.set_epoch(state.epoch)

    def expect(self, iterator: EpochIterator | None) -> None:
        """Forget the latest epoch, as `iterator` is about to open the next."""
        self.latest, self._is_inside_epoch, self._before_last_step = None, False, None
        if self._trainer_reads_ahead and iterator:
            iterator.before_each(self._hold_state)

    def enter(self, epoch: Epoch) -> None:
        self.latest, self._is_inside_epoch, self._first_step = epoch, True, epoch.progress().step
        self.next_epoch, self._loaded = epoch.run.epoch + 1, None

    def announce(self, epoch: int, iterator: EpochIterator | None) -> None:
        """Lightning keeps a batch of a loader with no length in hand, and takes the first before it names the epoch.

        A trainer that does so, and then goes on or turns out to want another epoch, gets states that count one less.
        """
        latest = self.latest
        if iterator and latest and latest.progress().step - self._first_step == 1 and not latest.is_finished:
            iterator.before_each(self._hold_state)
            self._trainer_reads_ahead |= epoch != latest.run.epoch
        self.set_epoch(epoch)

    def _hold_state(self) -> None:
        if self.latest and not self.latest.is_finished:
            self._before_last_step, self.next_epoch = self.latest.state(), self.latest.run.epoch + 1
            self._trainer_reads_ahead = self._is_inside_epoch = True
