"""The text that ``rowdelta inspect`` prints."""

import json

from rowdelta.cli import text
from rowdelta.inspection import Facts

_NOTE_WIDTH = 60
_LOG_HEADER = "seq", "kind", "run", "time", "rows", "wire", "size", "files", "largest part", "notes"


def render(facts: Facts) -> str:
    renderers = {"program": _render_program, "log": _render_log, "data": _render_data}
    return "\n\n".join(renderers[facts["type"]](facts))


def _render_program(facts: Facts) -> list[str]:
    total = text.size(sum(table["bytes"] for table in facts["tables"]))
    tables = []
    for table in facts["tables"]:
        shape = [table["rows"], table["dim"], table["dtype"]]
        tables.append([table["fqn"], *shape, text.size(table["bytes"]), table["tracked"]])
    readers = [(t["fqn"], t["feature_type"], t["features"]) for t in facts["tables"]]
    for path, declared in facts["declared_features"].items():
        readers += [(path, entry["feature_type"], entry["feature_names"]) for entry in declared]
    features = [[path or "(model)", kind, ", ".join(names)] for path, kind, names in readers]
    modules = [[path or "(model)", name] for path, name in facts["modules"].items()]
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
        text.table(["read by", "type", "features"], features),
        *_render_inputs(facts["inputs"]),
        text.table(["module", "qualname"], modules),
    ]


def _render_inputs(inputs: Facts | None) -> list[str]:
    if inputs is None:
        return []
    rows = [[fqn, ", ".join(names) or "(none)"] for fqn, names in inputs["tables"].items()]
    unread = text.printable(", ".join(inputs["unread"]) or "(none)")
    return [text.table(["table", "inputs that reach it"], rows), f"unread inputs: {unread}"]


def _render_log(facts: Facts) -> list[str]:
    sections = [
        f"log, up to seq {facts['head']}",
        text.table(_LOG_HEADER, [_commit_row(commit) for commit in facts["commits"]]),
    ]
    if facts["channels"]:
        pointers = [
            [name, seq or "damaged", ", ".join(map(str, facts["previous_seqs"][name])) or "-"]
            for name, seq in facts["channels"].items()
        ]
        sections.append(text.table(["channel", "seq", "before that"], pointers))
    if facts["model"]:
        tables = [[fqn, *shape] for fqn, shape in facts["model"]["tables"].items()]
        sections.append(text.table(["table", "rows", "dim"], tables))
    intact = [commit for commit in facts["commits"] if "error" not in commit]
    commits = [commit for commit in intact if commit["kind"] != "checkpoint"] or intact
    if commits:
        sections += _render_commit(commits[-1])
    return sections


def _commit_row(commit: Facts) -> list[object]:
    if "error" in commit:
        return [commit["seq"], commit["kind"], *["-"] * 8]
    largest = "-"
    if parts := _parts(commit):
        name, _, nbytes = parts[0]
        largest = f"{nbytes / max(commit['bytes'], 1):.0%} {name}"
    return [
        commit["seq"],
        commit["kind"],
        commit["run_id"],
        commit["time"],
        commit["rows"],
        commit["wire"] or "-",
        text.size(commit["bytes"]),
        commit["files"],
        largest,
        _notes(commit),
    ]


def _notes(commit: Facts) -> str:
    notes = []
    if commit["resumes"] is not None:
        notes.append("resumed")
    if commit["rolls_back_to"] is not None:
        notes.append(f"rollback to {commit['rolls_back_to']}")
    if commit["training_state"] is not None:
        notes.append(f"training state {_state_share(commit)}")
        if restart_seq := commit["training_state"]["restart_at"]:
            notes.append(f"at close; a trainer restarts from {restart_seq}")
    if commit["metadata"] is not None:
        metadata = json.dumps(commit["metadata"], ensure_ascii=False)
        notes.append(metadata if len(metadata) <= _NOTE_WIDTH else f"{metadata[:_NOTE_WIDTH]}...")
    return ", ".join(notes)


def _state_share(commit: Facts) -> str:
    """Give the size of the training state, and its share of all the commit's data files."""
    nbytes = commit["training_state"]["bytes"]
    return f"{text.size(nbytes)} ({nbytes / max(nbytes + commit['bytes'], 1):.0%})"


def _render_commit(commit: Facts) -> list[str]:
    """Render one commit in full: where its bytes went, its programs and its metadata."""
    sections, where = [], f"seq {commit['seq']}"
    if parts := _parts(commit):
        rows = [[name, count, text.size(nbytes)] for name, count, nbytes in parts]
        sections.append(text.table([f"contents of {where}", "rows", "size"], rows))
    if (state := commit["training_state"]) is not None:
        names = text.printable(", ".join(state["names"]))
        sections.append(f"training state of {where}: {_state_share(commit)}; {names}")
        if parts := _parts(state):
            rows = [[name, count, text.size(nbytes)] for name, count, nbytes in parts]
            sections.append(text.table(["its contents", "rows", "size"], rows))
    programs = [
        [name, file["checksum"], text.size(file["size"]), file["compiled"]]
        for name, file in commit["programs"].items()
    ]
    if programs:
        header = [f"program of {where}", "checksum", "size", "compiled"]
        sections.append(text.table(header, programs))
    if commit["metadata"] is not None:
        metadata = json.dumps(commit["metadata"], ensure_ascii=False)
        sections.append(f"metadata of {where}: {text.printable(metadata)}")
    return sections


def _parts(commit: Facts) -> list[tuple[str, int | str, int]]:
    """List the name, rows and bytes of each table and dense tensor, the largest first."""
    parts = []
    for contents in (commit["tables"], commit["dense"]):
        for name, part in (contents or {}).items():
            parts.append((name or "(model)", part.get("rows", "-"), part["bytes"]))
    return sorted(parts, key=lambda part: -part[2])


def _render_data(facts: Facts) -> list[str]:
    title = (
        f"data file, format version {facts['format_version']}, seq {facts['seq']} "
        f"of run {facts['run_id']}, {facts['wire']} rows"
    )
    tables = [[t["fqn"], t["rows"], t["columns"], t["raw_ids"]] for t in facts["tables"]]
    return [
        text.printable(title),
        text.table(["table", "rows", "columns", "raw ids"], tables),
        text.table(["dense tensor", "shape"], list(facts["dense"].items())),
    ]
