"""The tables of algorithm.md that quote the audit's schedule: `python docs/schedule_tables.py` prints them."""

from unfooled.evaluation.schedule import EFFORTS, Round

HEADER = "role", "stage", "classes", "steps", "first step", "smoothing", "momentum", "start", "first radius"
AMOUNTS = {
    "targets": "target classes considered",
    "patience": "restarts in a row that must fail",
    "most_restarts": "most restarts",
    "first_wave": "first wave, as a share of the survivors",
    "caution": "caution",
    "check_queries": "queries of each black-box search in the self-check",
    "resolution": "resolution of the self-check",
    "most_checks": "most samples of the self-check",
    "draws": "draws for each gradient of a random model",
    "queries": "queries of the black-box attacks",
}


def table(*rows):
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "".join(f"| {' | '.join(f'{c:g}' if isinstance(c, float) else str(c) for c in line)} |\n" for line in lines)


def rounds_table(schedule):
    first = [
        Round("first steps", 1, schedule.first_steps),
        Round("other classes", schedule.targets, schedule.first_steps),
    ]
    roles = {"first": first, "round": schedule.rounds, "restart": schedule.restarts, "self-check": schedule.check}
    rows = []
    for role, rounds in roles.items():
        for each in rounds:
            s = each.settings
            steps = f"{each.repeats} × {s.steps}" if each.repeats > 1 else s.steps
            radius = "" if s.start == "target" else s.first_radius
            rows.append(
                (role, f"`{each.name}`", each.targets, steps, s.first_step, s.width, s.momentum, s.start, radius)
            )
    return table(HEADER, *rows)


def no_radius_table(schedule):
    return "".join(
        line for line in rounds_table(schedule).splitlines(True) if not line.startswith(("| first | `first", "| self"))
    )


def amounts_table():
    schedules = {**EFFORTS, "standard, L1": EFFORTS["standard"].sparse(), "L0": EFFORTS["standard"].for_pixels()}
    schedules["patch"] = schedules["L0"].for_patches()
    rows = ((text, *(getattr(each, name) for each in schedules.values())) for name, text in AMOUNTS.items())
    return table(("", *schedules), *rows)


def tables():
    standard = EFFORTS["standard"]
    schedules = standard, standard.sparse(), standard.for_pixels(), EFFORTS["quick"], EFFORTS["thorough"]
    return [*map(rounds_table, schedules), no_radius_table(standard.with_no_radius(sparse=False)), amounts_table()]


if __name__ == "__main__":
    print(*tables(), sep="\n")
