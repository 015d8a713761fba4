"""site.visibility: each layer of a decoder sees its past, or the window that it declares."""

from attnspec.core.errors import Undecided
from attnspec.infer.declarations import Declaration, declarations
from attnspec.infer.rotary.surroundings import Surroundings
from attnspec.infer.vocabulary import names
from attnspec.inside.sites.sight import Sight, sight_of
from attnspec.inside.sites.site import Site
from attnspec.inside.sites.suspects import masking

ANY = "pattern=any"


def check_visibility(site: Site) -> None:
    if not site.occasion.is_decoder or site.occasion.masked or (sight := sight_of(site)) is None:
        return
    masks = masking(site.pair.between)
    if (ahead := sight.reach[1]) > 0:
        cause = "Its mask lets a query see later keys" if masks else "Nothing hides the later keys"
        raise site.breach(f"a query sees the key {ahead} after it", cause, masks)
    if site.is_set(ANY):
        return
    if not sight.seen.diagonal()[1:].any():
        raise site.breach("no query sees its own key", "Its mask hides the diagonal", masks, unless=ANY)
    if not (sight.is_a_band or sight.chunk):
        raise Undecided(f"it sees neither all the past, nor a window. If that is intended, pass --set {ANY}")
    check_window(site, sight)


def check_window(site: Site, sight: Sight) -> None:
    back, count, masks = sight.reach[0], len(sight.seen), masking(site.pair.between)
    is_local = Surroundings(site.occasion.root, site.owner.path).is_local
    of_layer = declarations(site.module, names("keys_in_window"), (int,), configs=bool(is_local))
    own = [one for one in of_layer if one.value > 0 and is_local is not False][:1]
    of_model = declarations(site.occasion.root, names("window", "chunk_length"), (int,))
    said = own or [one for one in of_model if one.value > 0]

    def fits(one: Declaration) -> bool:
        """A config's `sliding_window` counts the query's own key. Other names may or may not."""
        counts_own = one.path.endswith(names("keys_in_window")) and "config" in vars(site.module)
        return one.value in ((back + 1,) if counts_own else (back, back + 1, 2 * back))

    if back < count - 1 and said and not any(map(fits, said)):
        cause = f"Its window is not that of {said[0].reason.text}"
        raise site.breach(f"a query sees {back + 1} keys", cause, masks, unless=ANY)
    if back == count - 1 and own and count > own[0].value + 1:
        raise site.breach(
            f"a query sees all {count} keys", f"It ignores {own[0].reason.text}", masks, unless=ANY
        )
