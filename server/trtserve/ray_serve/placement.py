"""Chooses the replica for a model. It has no clock, and keeps only names that a replica knows."""

from bisect import insort
from collections import OrderedDict
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from zlib import crc32

_CLAIM_S = 10.0  # for a model that was sent to a replica to appear in its reports


@dataclass
class _Replica:
    names: Set[str] = frozenset()
    held: Mapping[str, float] = field(default_factory=dict)
    share: float = 0.0  # of its budget, that its models hold
    sized_count: int = 0  # of the models that make up that share
    claim_count: int = 0


class Placement:
    """A model that is held or claimed costs a look-up, and any other one pass over the replicas."""

    def __init__(self) -> None:
        # By model: the replica, and until when. The first to end is in front.
        self.claims: OrderedDict[str, tuple[str, float]] = OrderedDict()
        self._replicas: dict[str, _Replica] = {}
        self._holders: dict[str, list[str]] = {}  # by model, in order

    def report(self, key: str, names: Set[str], held: Mapping[str, float]) -> None:
        """Adds or updates a replica. It keeps both arguments, which mustn't change afterwards.

        `names` are the models in its sources. `held` has the share of its budget that each loaded
        model takes, or 0 for one whose size isn't known yet.
        """
        replica = self._replicas.setdefault(key, _Replica())
        for model in replica.held.keys() - held.keys():
            self._holders[model].remove(key)
            if not self._holders[model]:
                del self._holders[model]
        for model in held.keys() - replica.held.keys():
            insort(self._holders.setdefault(model, []), key)
            if model in self.claims:
                self._end_claim(model)
        replica.names, replica.held = names, held
        replica.share, replica.sized_count = sum(held.values()), sum(map(bool, held.values()))

    def remove(self, key: str) -> None:
        self.report(key, frozenset(), {})
        for model in [x for x, (own, _) in self.claims.items() if own == key]:
            self._end_claim(model)
        del self._replicas[key]

    def choose(self, model: str, now_s: float) -> str | None:
        """Returns the replica for a request. None: no replica has that model, so any will do."""
        if holders := self._holders.get(model):
            # Always the same one, so that other copies age out, but not the same for all models.
            return holders[crc32(model.encode()) % len(holders)]
        while self.claims and self.claims[oldest := next(iter(self.claims))][1] <= now_s:
            self._end_claim(oldest)
        if claim := self.claims.get(model):
            return claim[0]
        if (key := self._emptiest_with(model)) is not None:
            self.claims[model] = key, now_s + _CLAIM_S
            self._replicas[key].claim_count += 1
        return key

    def _emptiest_with(self, model: str) -> str | None:
        replicas = self._replicas
        sized_count = sum(each.sized_count for each in replicas.values())
        usual_share = sum(x.share for x in replicas.values()) / sized_count if sized_count else 1
        fullness = [
            (x.share + usual_share * (len(x.held) - x.sized_count + x.claim_count), key)
            for key, x in replicas.items()
            if model in x.names
        ]
        return min(fullness)[1] if fullness else None

    def _end_claim(self, model: str) -> None:
        key, _ = self.claims.pop(model)
        self._replicas[key].claim_count -= 1
