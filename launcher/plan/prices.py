"""Price cards alike, so that a comparison does not reward a card for who happens to rent it out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.plan.hardware import MARKETPLACES, Gpu


@dataclass(frozen=True)
class PriceBasis:
    providers: tuple[str, ...] | None = None
    """Those whose quotes count. None for a single card, which any price will do for."""

    @classmethod
    def of(cls, gpus: Sequence[Gpu]) -> "PriceBasis":
        """Take the providers that quote every proven card that has a listed price, marketplaces aside."""
        if len(gpus) == 1:
            return cls()
        listed = [gpu for gpu in gpus if gpu.price_is_firm and not gpu.own_price]
        listed = [gpu for gpu in listed if gpu.proven] or listed
        counts = Counter(provider for gpu in listed for provider in gpu.quotes.keys() - MARKETPLACES)
        return cls(tuple(sorted(name for name, count in counts.items() if count == len(listed))))

    def priced(self, gpu: Gpu) -> Gpu:
        """Return the card with only the quotes that count, if it has them."""
        if self.providers is None or not self.can_rank(gpu):
            return gpu
        counted = gpu.quotes.keys() - MARKETPLACES if gpu.own_price else set(self.providers)
        return gpu.model_copy(update={"quotes": {k: usd for k, usd in gpu.quotes.items() if k in counted}})

    def can_rank(self, gpu: Gpu) -> bool:
        if self.providers is None:
            return gpu.price_usd_per_hour is not None
        if gpu.own_price:
            return gpu.price_is_firm
        return bool(self.providers) and gpu.quotes.keys() >= set(self.providers)
