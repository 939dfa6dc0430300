"""What the committed run folders are compared by."""

from orchestrator.scheduling.core.journal import merge
from orchestrator.scheduling.log.write_ahead import WriteAheadLog
from testkit.store.rehearsal import identity


def waiting_groups(folder):
    """The identities of the scored groups that are in no batch yet."""
    journal = WriteAheadLog(folder.journal)
    places = merge(found.entries).places.values() if (found := journal.recover()) else []
    return [identity(journal.read(place.group_id).group) for place in places if place and place.tokens is not None]
