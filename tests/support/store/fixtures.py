"""What the committed run folders are compared by."""

from orchestrator.log.journal import Journal
from orchestrator.scheduling.journal import merge
from tests.support.store.rehearsal import identity


def waiting_groups(folder):
    """The identities of the scored groups that are in no batch yet."""
    journal = Journal(folder.journal)
    places = merge(found.entries).places.values() if (found := journal.recover()) else []
    return [identity(journal.read(place.group_id).group) for place in places if place and place.tokens is not None]
