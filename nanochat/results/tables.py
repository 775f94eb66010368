"""Numbers and tables as people read them, in the terminal and the report. A table's first row is its header."""

import csv
import io
from datetime import UTC, datetime
from typing import Any

from nanochat.results.compare import SIZES, Comparison, Group, Spread
from nanochat.results.summary import Summary
from nanochat.store.records import Billing, TaskScore

Table = list[list[Any]]
COMPARISON_KEY = "± is a 95% interval over seeds. * marks the frontier: nothing cheaper has a lower mean val_bpb."


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"


def figure(value: Any, spec: str = "", unknown: str = "-") -> str:
    return unknown if value is None else format(value, spec)


def dollars(value: float | None) -> str:
    return "unknown" if value is None else f"${value:.2f}" if abs(value) >= 0.1 or not value else f"${value:.4f}"


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.1f} MB"


def attempts_table(summary: Summary) -> Table:
    return [["attempt", "began (UTC)", "status", "steps", "time", "cost", "price", "hardware", "reason"]] + [
        [
            attempt["attempt"],
            f"{datetime.fromtimestamp(attempt['started'], UTC):%m-%d %H:%M:%S}",
            attempt["status"],
            f"{attempt['from_step']}-{attempt['to_step']}",
            duration(attempt["wall_s"]),
            dollars(attempt["cost_usd"]),
            price_text(attempt["billing"]),
            "{processes} x {hardware}".format(**attempt["runtime"]) if attempt["runtime"] else "-",
            attempt["reason"] or "",
        ]
        for attempt in summary["attempts"]
    ]


def price_text(billing: Billing) -> str:
    if billing["price_per_hour"] is None:
        return "unknown"
    nodes = f" x {billing['nodes']} nodes" if billing["nodes"] > 1 else ""
    return f"${billing['price_per_hour']:.4g}/h{nodes} ({billing['price_source']})"


def cost_table(summary: Summary) -> Table:
    def add(name: str, usd: float | None, time: str = "", share: str = "") -> None:
        rows.append([name, time, share, dollars(usd)])

    ledger, rows = summary["ledger"], [["part", "time", "share", "cost"]]
    for name, part in ledger["parts"].items():
        share = figure(part["seconds"] / ledger["wall_s"] if ledger["wall_s"] else None, ".0%")
        add("lost steps" if name == "lost" else name, part["usd"], duration(part["seconds"]), share)
    add(f"transfer ({ledger['transfer_gb']:.2f} GB)", ledger["transfer_usd"])
    if ledger["unpriced_gb"]:
        add(f"of that, {ledger['unpriced_gb']:.2f} GB not in the total", None)
    if ledger["disk_usd"] or ledger["controller_usd"]:
        add("disk", ledger["disk_usd"])
        add("controller", ledger["controller_usd"])
    add("total", ledger["cost_usd"], duration(ledger["wall_s"]))
    if ledger["saving_usd"] is not None:
        add("on demand, without the lost steps", ledger["on_demand_usd"])
        add("saving", ledger["saving_usd"])
    return rows


def comparison_table(groups: list[Group]) -> Table:
    def spread(values: Spread, show: Any) -> str:
        return str(show(values["mean"])) + ("" if values["interval"] is None else f" ± {show(values['interval'])}")

    def score(value: float | None) -> str:
        return figure(value, ".4f")

    by_code = any("code" in group["settings"] for group in groups)  # a hash tells nobody which is which
    rows = [
        [
            group["label"] + " *" * group["on_frontier"],
            *(group["runs"][:1] if by_code else []),
            len(group["runs"]),
            spread(group["val_bpb"], score),
            spread(group["core"], score),
            spread(group["wall_s"], duration),
            spread(group["cost_usd"], dollars),
            figure(group["difference"], "+.4f") + (f" ± {at:.4f}" if (at := group["difference_interval"]) else ""),
            _verdict_text(group),
        ]
        for group in groups
    ]
    return [["group", *["first run"] * by_code, "seeds", "val_bpb", "CORE", "time", "cost", "change", "verdict"], *rows]


def _verdict_text(group: Group) -> str:
    text, more = group["verdict"], group["more_seeds"]
    if group["p_value"] is not None:
        text += f" (p={group['p_value']:.2g}{', paired' * group['paired']})"
    if group["difference"] is not None and group["compute_ratio"]:
        text += f", with {group['compute_ratio']:.2f}x the compute"
    if group["verdict"] == "within noise":
        text += f"; about {more} more seeds would settle it" if more else "; too small to settle"
    return text


def as_csv(comparison: Comparison) -> str:
    rows, text = list(map(_csv_row, comparison["groups"])), io.StringIO()
    csv.writer(text).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def _csv_row(group: Any) -> dict[str, object]:
    row = {"label": group["label"], "seeds": len(group["runs"])}
    for name in ("val_bpb", "core", "wall_s", "cost_usd"):
        row |= {f"{name}_{kind}": group[name][kind] for kind in ("mean", "interval")}
    judged = ("difference", "p_value", "verdict", "on_frontier", "difference_interval", "compute_ratio")
    row |= {name: group[name] for name in (*judged, "runs", *SIZES)} | {"runs": " ".join(group["runs"])}
    row |= {f"{name}_mean": group[name]["mean"] for name in ("training_s", "training_usd", "one_off_usd")}
    for name in ("compute", "time", "money"):
        ratio = (group["multiplier"] or {}).get(name) or {}
        row |= {f"{name}_multiplier_{key}": ratio.get(key) for key in ("value", "low", "high")}
    # A spreadsheet would run text that starts like a formula.
    return {key: f"'{cell}" if isinstance(cell, str) and cell[:1] in "=+-@\t\r" else cell for key, cell in row.items()}


def chat_table(tasks: dict[str, TaskScore]) -> Table:
    rows = [[name, f"{t['accuracy']:.4f}", f"{t['baseline']:.2f}", t["examples"]] for name, t in tasks.items()]
    return [["task", "accuracy", "chance", "examples"], *rows]


def core_table(tasks: dict[str, TaskScore]) -> Table:
    rows = [[name, f"{t['accuracy']:.4f}", f"{t['centered']: .4f}", t["examples"]] for name, t in tasks.items()]
    return [["task", "accuracy", "centred", "examples"], *rows]
