"""Deals the positions of one sequence of samples among workers, by the notes of each round.

A worker's *hand* has the positions that it has been dealt and not trained on. Its note shows that
hand and asks for more. All workers read the same notes, so they agree on who gets what, and on
whose hand must be taken over. It knows nothing of data, torch or the network.
"""

import copy
import json
import random
from collections import deque
from collections.abc import Iterable
from typing import Any

ENDLESS = 2**62

# What a note asks for comes a round later, and must then last for another. One more is to spare.
_ROUNDS_IN_HAND = 3
# With many ranges, the rest show in later notes.
_RANGES_IN_NOTE = 16

Hand = list[range]


def _size(hand: Hand) -> int:
    return sum(map(len, hand))


def _below(hand: Iterable[range], end: int) -> Hand:
    cut = (range(each.start, min(each.stop, end), each.step) for each in hand)
    return [each for each in cut if each]


def _packed(hand: Hand) -> list[list[int]]:
    return [[each.start, each.stop, each.step] for each in hand]


def _unpacked(ranges: Iterable[Iterable[int]]) -> Hand:
    return [range(*each) for each in ranges]


def _part(hand: Hand, skipped: int, count: int) -> Hand:
    part = []
    for each in hand:
        part.append(each[skipped : skipped + count])
        skipped, count = max(skipped - len(each), 0), count - len(part[-1])
    return [each for each in part if each]


class Dealer:
    def __init__(self, seed: int | None = None) -> None:
        """The ranks of an island give one seed, so that they are one worker."""
        self._names = random.Random(seed)
        self.end = ENDLESS
        self.finished = 0  # How many positions all workers had trained on, as of the last round.
        self._name = self._new_name()
        self._hand: Hand = []
        self._next = 0  # The first position that is in no hand yet.
        self._lanes = 0  # Until the first notes, each founder has every so many positions.
        self._others: dict[str, Hand] = {}  # As of the last round, this worker's too.
        self._heard = ""
        self._notes = 0
        self._drawn: deque[int] = deque()  # The sizes of batches that are yet to be trained on.

    def _new_name(self) -> str:
        return self._names.randbytes(4).hex()

    def start(self, end: int, founder: tuple[int, int] | None) -> None:
        """`founder` has the rank and world size, in a job that has taken no step."""
        self.end = end
        if founder and not self._heard:
            rank, self._lanes = founder
            self._hand = [range(rank, ENDLESS, self._lanes)]
        self._hand = _below(self._hand, end)
        self._drawn.clear()

    def draw(self, count: int) -> list[int] | None:
        """The next positions: fewer only at the end, and None if it takes a round to get them."""
        positions = [p for each in _part(self._hand, sum(self._drawn), count) for p in each]
        if len(positions) < count and self._next < self.end and not self._lanes:
            return None
        if positions:
            self._drawn.append(len(positions))
        return positions

    def spend(self, batches: int) -> None:
        """So many have been trained on."""
        spent = sum(self._drawn.popleft() for _ in range(min(batches, len(self._drawn))))
        self._hand = _part(self._hand, spent, ENDLESS)

    def note(self, samples_per_round: int) -> str:
        needed = sum(self._drawn) + _ROUNDS_IN_HAND * samples_per_round
        spare = needed // 8  # So that a deep queue of batches does not make for many ranges.
        lack = needed - _size(self._hand)
        next_ = self._next
        if self._lanes and self._hand:
            next_ = self._hand[0].start // self._lanes * self._lanes + needed * self._lanes
        elif self._lanes:
            next_ = self.end
        self._notes += 1
        hand = _packed(self._hand[:_RANGES_IN_NOTE])
        fields = (
            self._name,
            self._notes,
            min(next_, self.end),
            lack + spare if lack > 0 else 0,
            hand,
            self._lanes,
        )
        return json.dumps(fields, separators=(",", ":")) + "\n"

    def hear(self, text: str) -> None:
        """Takes a round's notes. It may be given the same ones again."""
        if not text or text == self._heard:
            return
        self._heard = text
        notes = [json.loads(line) for line in text.splitlines()]
        first = dealt = max(note[2] for note in notes)
        if not self._next and len({note[5] for note in notes} - {0}) > 1:
            # The founders have counted each other differently, so their lanes cross or leave gaps.
            first = dealt = 0
            self._drawn = deque(0 for _ in self._drawn)
        hands, grants = {}, {}
        for name, _, _, wanted, hand, _ in notes:
            grants[name] = _below([range(dealt, dealt + wanted)], self.end)
            hands[name] = _below(_unpacked(hand), first) + grants[name]
            dealt += wanted
        self._next, self._lanes = max(self._next, min(dealt, self.end)), 0
        if (
            self._name not in hands
        ):  # The round has gone on without this worker, and so has its hand.
            self._hand, self._others = [], {}
            self._drawn = deque(0 for _ in self._drawn)
            return
        self._hand = _below(self._hand, first) + grants[self._name]
        heir = next((name for name in hands if name in self._others), None)
        left = [each for name, hand in self._others.items() if name not in hands for each in hand]
        if heir is not None:
            hands[heir] = hands[heir] + left
        if heir == self._name:
            self._hand += left
        self._others = hands
        self.finished = max(self.finished, self._next - sum(map(_size, hands.values())))

    def saved(self, notes: str) -> str:
        """Its state once it has heard those."""
        later = copy.deepcopy(self)
        later.hear(notes)
        fields: dict[str, Any] = {
            "name": later._name,
            "hand": _packed(later._hand),
            "next": later._next,
            "lanes": later._lanes,
            "others": {name: _packed(hand) for name, hand in later._others.items()},
            "heard": later._heard,
            "notes": later._notes,
            "finished": later.finished,
        }
        return json.dumps(fields)

    def load(self, saved: str, keeps_hand: bool) -> None:
        """A worker that rejoins others who have trained on has lost its hand to them."""
        fields = json.loads(saved)
        self._next, self.finished = fields["next"], fields["finished"]
        self._heard, self._notes = fields["heard"], fields["notes"]
        self._drawn.clear()
        self._name = fields["name"] if keeps_hand else self._new_name()
        self._lanes = fields["lanes"] if keeps_hand else 0
        self._hand = _unpacked(fields["hand"]) if keeps_hand else []
        others = fields["others"] if keeps_hand else {}
        self._others = {name: _unpacked(hand) for name, hand in others.items()}
