"""The text that ``rowdelta inspect`` prints."""

from rowdelta.cli import text
from rowdelta.inspection import Facts


def render(facts: Facts) -> str:
    renderers = {"program": _render_program, "log": _render_log, "data": _render_data}
    return "\n\n".join(renderers[facts["type"]](facts))


def _render_program(facts: Facts) -> list[str]:
    total = text.size(sum(table["bytes"] for table in facts["tables"]))
    tables = []
    for table in facts["tables"]:
        shape = [table["rows"], table["dim"], table["dtype"]]
        tables.append([table["fqn"], *shape, text.size(table["bytes"]), _yes_no(table["tracked"])])
    readers = [(t["fqn"], t["feature_type"], t["features"]) for t in facts["tables"]]
    for path, declared in facts["declared_features"].items():
        readers += [(path, entry["feature_type"], entry["feature_names"]) for entry in declared]
    title = f"program, format version {facts['format_version']}, {len(tables)} tables, {total}"
    if facts["method"] != "forward":
        title += f"\nruns {text.printable(facts['method'])}"
    if compiled := facts.get("compiled"):
        held = "with" if compiled["weights"] else "without"
        entry_points = ", ".join(compiled["entry_points"])
        title += f"\ncompiled for {compiled['device']}, {held} weights: {entry_points}"
    elif not facts["weights"]:
        title += "\nwithout weights: fill it from a log"
    return [
        title,
        text.table(["table", "rows", "dim", "dtype", "size", "tracked"], tables),
        text.table(
            ["read by", "type", "features"],
            [[path or "(model)", kind, ", ".join(names)] for path, kind, names in readers],
        ),
        *_render_inputs(facts["inputs"]),
        text.table(
            ["module", "qualname"],
            [[path or "(model)", name] for path, name in facts["modules"].items()],
        ),
    ]


def _render_inputs(inputs: Facts | None) -> list[str]:
    if inputs is None:
        return []
    rows = [[fqn, ", ".join(names) or "(none)"] for fqn, names in inputs["tables"].items()]
    unread = text.printable(", ".join(inputs["unread"]) or "(none)")
    return [text.table(["table", "inputs that reach it"], rows), f"unread inputs: {unread}"]


def _render_log(facts: Facts) -> list[str]:
    commits = [_commit_row(commit) for commit in facts["commits"]]
    sections = [
        f"log, up to seq {facts['head']}",
        text.table(["seq", "kind", "run", "time", "rows", "wire", "size", "files"], commits),
    ]
    if facts["model"]:
        tables = [[fqn, *shape] for fqn, shape in facts["model"]["tables"].items()]
        sections.append(text.table(["table", "rows", "dim"], tables))
    return sections


def _commit_row(commit: Facts) -> list[object]:
    if "error" in commit:
        return [commit["seq"], commit["kind"], "-", "-", "-", "-", "-", "-"]
    return [
        commit["seq"],
        commit["kind"],
        commit["run_id"][:8],
        commit["time"],
        commit["rows"],
        commit["wire"] or "-",
        text.size(commit["bytes"]),
        commit["files"],
    ]


def _yes_no(flag: bool) -> str:
    return "yes" if flag else "no"


def _render_data(facts: Facts) -> list[str]:
    title = (
        f"data file, format version {facts['format_version']}, seq {facts['seq']} "
        f"of run {facts['run_id'][:8]}, {facts['wire']} rows"
    )
    tables = [[t["fqn"], t["rows"], t["columns"], _yes_no(t["raw_ids"])] for t in facts["tables"]]
    return [
        text.printable(title),
        text.table(["table", "rows", "columns", "raw ids"], tables),
        text.table(["dense tensor", "shape"], list(facts["dense"].items())),
    ]
