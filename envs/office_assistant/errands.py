"""Seeded offices, and errands in them. An errand does its work on the office, and returns the request for it."""

from collections.abc import Callable
from random import Random

from office_assistant.office import DAYS, HOURS, Office, create_event, free_hours

NAMES = ["Ada", "Bao", "Cleo", "Dev", "Emre", "Fay", "Gus", "Hana", "Ivo", "Jun", "Kofi", "Lena", "Mia", "Noor"]
TITLES = [
    f"{topic} {kind}"
    for topic in ("Budget", "Hiring", "Launch", "Design", "Sales", "Security", "Roadmap", "Support")
    for kind in ("review", "planning", "update", "workshop")
]


def draw_office(rng: Random) -> Office:
    people = rng.sample(NAMES, 6)
    slots = [(day, hour) for day in DAYS for hour in rng.sample(HOURS, rng.randint(2, 5))]
    titles, ids = rng.sample(TITLES, len(slots)), rng.sample(range(100, 900), len(slots) + 12)
    return {
        "contacts": {name: f"{name.lower()}{rng.randint(10, 99)}@example.com" for name in people},
        "events": [
            {"id": ids.pop(), "title": title, "day": day, "hour": hour, "guests": sorted(rng.sample(people, 2))}
            for title, (day, hour) in zip(titles, slots, strict=True)
        ],
        "tasks": [
            {"id": ids.pop(), "title": f"Notes on {title}", "owner": rng.choice(people[:4]), "done": index % 3 == 0}
            for index, title in enumerate(rng.sample(TITLES, 12))
        ],
        "sent": [],
    }


def cancel_meetings(rng: Random, office: Office) -> str:
    chosen = rng.choice(office["events"])
    guest, days = rng.choice(chosen["guests"]), sorted({chosen["day"], rng.choice(DAYS)}, key=DAYS.index)
    office["events"] = [e for e in office["events"] if not (e["day"] in days and guest in e["guests"])]
    return f"{guest} is away on {' and '.join(days)}. Cancel my meetings with {guest} then."


def move_meeting(rng: Random, office: Office) -> str:
    event = rng.choice(office["events"])
    day = rng.choice([day for day in DAYS if day != event["day"]])
    request = f'Move "{event["title"]}" from {event["day"]} to my last free hour on {day}.'
    event.update(hour=free_hours(day, office)[-1], day=day)
    return request


def book_meeting(rng: Random, office: Office) -> str:
    title = rng.choice([title for title in TITLES if all(event["title"] != title for event in office["events"])])
    day, guest = rng.choice(DAYS), rng.choice(list(office["contacts"]))
    create_event(title, day, free_hours(day, office)[0], [guest], office)
    return f'Book "{title}" with {guest} in my first free hour on {day}.'


def write_to_guests(rng: Random, office: Office) -> str:
    event, subject = rng.choice(office["events"]), rng.choice(["Agenda", "Room change", "Running late", "Slides"])
    office["sent"] += [[office["contacts"][guest], subject] for guest in event["guests"]]
    return f'Email each guest of "{event["title"]}" on {event["day"]}, with the subject "{subject}".'


def hand_over_tasks(rng: Random, office: Office) -> str:
    unfinished = [task for task in office["tasks"] if not task["done"]]
    old = rng.choice(unfinished)["owner"]
    new = rng.choice([name for name in office["contacts"] if name != old])
    for task in unfinished:
        task["owner"] = new if task["owner"] == old else task["owner"]
    return f"Give {old}'s unfinished tasks to {new}."


ERRANDS: list[Callable[[Random, Office], str]] = [
    cancel_meetings,
    move_meeting,
    book_meeting,
    write_to_guests,
    hand_over_tasks,
]
