"""What a loss that can be spread over ranks owes, and what a verdict on one rank leaves out."""

from attnspec.core.contract import Offer
from attnspec.kinds.siglip.ranks.loss import RankedLoss
from attnspec.kinds.siglip.signature import SEAT_NAMES


def offer_ranks(loss: RankedLoss) -> None:
    """One rank is a true use of such a loss, so it may conform there, with a caveat."""
    seats = [loss.roles[role] for role in SEAT_NAMES if role in loss.roles]
    if loss.world_size:
        loss.offers += [
            Offer(name, "ranks", "siglip.rank_loss", certain=True) for name in seats or ["its ranks"]
        ]
        if loss.limits.allow("backward"):
            loss.offers.append(
                Offer("its gradients on ranks", "ranks", "siglip.rank_gradients", certain=True)
            )
    is_spread = loss.world_size > 1 and loss.limits.allow("ranks")
    if (seats or loss.needs_group) and not is_spread:
        loss.unexercised += seats
        loss.caveats.append("on one rank only (try --set world_size=3)")
