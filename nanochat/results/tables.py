"""A summary's tables, as rows of text for the terminal and the report. The first row is the header."""

import csv
import io
from datetime import UTC, datetime
from typing import Any

from nanochat.results.compare import MEASURES, SIZES, Comparison, Group, Spread
from nanochat.results.figures import dollars, duration, figure
from nanochat.results.summary import Summary
from nanochat.store.records import Billing, TaskScore

Table = list[list[Any]]
COMPARISON_KEY = "± is a 95% interval over seeds. * marks the frontier: nothing cheaper has a lower mean val_bpb."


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
    ledger = summary["ledger"]
    rows = [["part", "time", "share", "cost"]]
    for name, part in ledger["parts"].items():
        share = figure(part["seconds"] / ledger["wall_s"] if ledger["wall_s"] else None, ".0%")
        rows.append(["lost steps" if name == "lost" else name, duration(part["seconds"]), share, dollars(part["usd"])])
    rows.append([f"transfer ({ledger['transfer_gb']:.2f} GB)", "", "", dollars(ledger["transfer_usd"])])
    if ledger["unpriced_gb"]:
        rows.append([f"of that, {ledger['unpriced_gb']:.2f} GB not in the total", "", "", dollars(None)])
    if ledger["disk_usd"] or ledger["controller_usd"]:
        rows += [
            ["disk", "", "", dollars(ledger["disk_usd"])],
            ["controller", "", "", dollars(ledger["controller_usd"])],
        ]
    rows.append(["total", duration(ledger["wall_s"]), "", dollars(ledger["cost_usd"])])
    if ledger["saving_usd"] is not None:
        rows += [
            ["on demand, without the lost steps", "", "", dollars(ledger["on_demand_usd"])],
            ["saving", "", "", dollars(ledger["saving_usd"])],
        ]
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


def as_csv(comparison: Comparison) -> str:
    rows = []
    for group in comparison["groups"]:
        row: dict[str, object] = {"label": group["label"], "seeds": len(group["runs"])}
        row |= {f"{name}_{kind}": group[name].get(kind) for name in MEASURES[:4] for kind in ("mean", "interval")}
        row |= {
            key: group.get(key)
            for key in ("difference", "p_value", "verdict", "on_frontier", "difference_interval", "compute_ratio")
        } | {"runs": " ".join(group["runs"])}
        row |= {name: group[name] for name in SIZES} | {f"{name}_mean": group[name]["mean"] for name in MEASURES[4:]}
        for name in ("compute", "time", "money"):
            ratio = (group["multiplier"] or {}).get(name)
            row |= {f"{name}_multiplier_{key}": ratio and ratio.get(key) for key in ("value", "low", "high")}
        # A spreadsheet would run text that starts like a formula.
        rows.append(
            {
                key: f"'{value}" if isinstance(value, str) and value[:1] in "=+-@\t\r" else value
                for key, value in row.items()
            }
        )
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0])
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _verdict_text(group: Group) -> str:
    text = group["verdict"] + (
        "" if group["p_value"] is None else f" (p={group['p_value']:.2g}{', paired' * group['paired']})"
    )
    if group["difference"] is not None:
        text += f", with {group['compute_ratio']:.2f}x the compute"
    if group["verdict"] == "within noise":
        text += (
            f"; about {more} more seeds would settle it" if (more := group["more_seeds"]) else "; too small to settle"
        )
    return text


def chat_table(tasks: dict[str, TaskScore]) -> Table:
    rows = [
        [label, f"{task['accuracy']:.4f}", f"{task['baseline']:.2f}", task["examples"]] for label, task in tasks.items()
    ]
    return [["task", "accuracy", "chance", "examples"], *rows]


def core_table(tasks: dict[str, TaskScore]) -> Table:
    rows = [
        [label, f"{task['accuracy']:.4f}", f"{task['centered']: .4f}", task["examples"]]
        for label, task in tasks.items()
    ]
    return [["task", "accuracy", "centred", "examples"], *rows]
