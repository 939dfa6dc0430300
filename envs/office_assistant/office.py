"""An office, and the tools that read and change it. A tool's docstring is what the model is told about it."""

import json
from typing import Any

Office = dict[str, Any]
"""`contacts` (name to address), `events` and `tasks` (lists of records), and `sent` (address and subject pairs)."""

DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
HOURS = range(9, 17)


def list_events(day: str, office: Office) -> str:
    """List a day's meetings. Each lasts one hour.

    Args:
        day: Monday to Friday.
    """
    _check_day(day)
    return json.dumps(sorted((e for e in office["events"] if e["day"] == day), key=lambda event: event["hour"]))


def create_event(title: str, day: str, hour: int, guests: list[str], office: Office) -> str:
    """Book a meeting of one hour.

    Args:
        title: Its title.
        day: Monday to Friday.
        hour: When it starts, from 9 to 16.
        guests: The guests' names.
    """
    _check_free(day, hour, office)
    if not isinstance(title, str) or not isinstance(guests, list):
        raise ValueError("title must be text, and guests a list of names")
    for name in guests:
        find_address(name, office)
    event_id = 1 + max((event["id"] for event in office["events"]), default=0)
    office["events"].append({"id": event_id, "title": title, "day": day, "hour": hour, "guests": sorted(guests)})
    return f"Booked as meeting {event_id}."


def move_event(event_id: int, day: str, hour: int, office: Office) -> str:
    """Move a meeting.

    Args:
        event_id: Its id, from list_events.
        day: Monday to Friday.
        hour: When it starts, from 9 to 16.
    """
    event = _record(office["events"], event_id)
    _check_free(day, hour, office)
    event.update(day=day, hour=hour)
    return "Moved."


def cancel_event(event_id: int, office: Office) -> str:
    """Cancel a meeting.

    Args:
        event_id: Its id, from list_events.
    """
    office["events"].remove(_record(office["events"], event_id))
    return "Cancelled."


def find_address(name: str, office: Office) -> str:
    """Look up a colleague's email address.

    Args:
        name: Their first name.
    """
    if name not in office["contacts"]:
        raise ValueError(f"there is no colleague named {name!r}")
    return str(office["contacts"][name])


def send_email(address: str, subject: str, office: Office) -> str:
    """Send one email. It can't be taken back.

    Args:
        address: The recipient's address.
        subject: The subject line.
    """
    office["sent"].append([str(address), str(subject)])
    return "Sent."


def list_tasks(owner: str, office: Office) -> str:
    """List a colleague's tasks.

    Args:
        owner: Their first name.
    """
    find_address(owner, office)
    return json.dumps([task for task in office["tasks"] if task["owner"] == owner])


def assign_task(task_id: int, owner: str, office: Office) -> str:
    """Give a task to a colleague.

    Args:
        task_id: Its id, from list_tasks.
        owner: The new owner's first name.
    """
    find_address(owner, office)
    _record(office["tasks"], task_id)["owner"] = owner
    return "Assigned."


TOOLS = [list_events, create_event, move_event, cancel_event, find_address, send_email, list_tasks, assign_task]


def outcome(office: Office) -> list[Any]:
    """What counts of a state: neither the order in which things were done, nor the ids that meetings got."""
    events = [[event[key] for key in ("day", "hour", "title", "guests")] for event in office["events"]]
    return [sorted(events), sorted(office["sent"]), office["tasks"]]


def free_hours(day: str, office: Office) -> list[int]:
    return [hour for hour in HOURS if all((e["day"], e["hour"]) != (day, hour) for e in office["events"])]


def _record(records: list[dict[str, Any]], record_id: int) -> dict[str, Any]:
    for record in records:
        if record["id"] == record_id:
            return record
    raise ValueError(f"nothing has the id {record_id!r}")


def _check_day(day: str) -> None:
    if day not in DAYS:
        raise ValueError(f"day must be one of {', '.join(DAYS)}")


def _check_free(day: str, hour: int, office: Office) -> None:
    _check_day(day)
    if hour not in free_hours(day, office):
        raise ValueError(f"{hour!r} is not a free hour from 9 to 16 on {day}")
