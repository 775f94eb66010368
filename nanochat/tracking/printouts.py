"""Results as the terminal shows them, for more than one command."""

from typing import Any

from costs.estimate import UNMEASURED
from nanochat.results.compare import SIZES, Comparison, Group
from nanochat.results.core_results import core_headline
from nanochat.results.summary import Summary
from nanochat.results.tables import COMPARISON_KEY, comparison_table, dollars, duration, figure
from nanochat.results.verdict import Ratio
from nanochat.tracking.terminal import Terminal

MOST_QUOTES = 30  # that are printed; SkyPilot's catalog has hundreds of machines


def print_summary(summary: Summary, store_uri: str, terminal: Terminal) -> None:
    speed = f"{figure(summary['tok_per_sec'], ',.0f')} tok/s, MFU {figure(summary['mfu'], '.1%', 'unknown')}"
    val_bpb = "-" if summary["val_bpb"] is None else f"{summary['val_bpb']:.4f} at step {summary['val_bpb_step']}"
    terminal.fields(
        {
            "run": summary["name"],
            "status": f"{summary['status']}, step {summary['step']} of {summary['num_iterations']}",
            "val_bpb": val_bpb,
            "CORE": core_headline(summary["core_result"]) if summary["core_result"] else "-",
            "speed": f"{speed}, peak memory {figure(summary['peak_memory_gb'], '.1f')} GB",
            "time": duration(summary["wall_s"]),
            "cost": dollars(summary["cost_usd"]) + (" (needs --price-per-hour)" if summary["cost_usd"] is None else ""),
            "checkpoint": f"{store_uri}/{summary['checkpoint']}" if summary["checkpoint"] else "-",
            "weights": summary["weights_sha256"] or "-",
        }
    )
    if parent := summary["parent"]:
        whole = dollars(summary["cost_with_ancestors_usd"])
        terminal.say(f"It started from {parent['name']}@{parent['step']}. With its ancestors, it has cost {whole}.")
    if summary["kept_steps"]:
        terminal.say(f"Checkpoints kept for --from: steps {', '.join(map(str, summary['kept_steps']))}.")
    if projection := summary["projection"]:
        terminal.say(
            f"Dry run: {'' if projection['batch_fits'] else 'the batch asked for DOES NOT FIT; '}"
            f"a device batch of {projection['device_batch_size']} fits, and a step takes "
            f"{projection['step_s']:.3f} s.\nProjected full run: {projection['full_steps']:,} steps in "
            f"{projection['projected_minutes']:,.1f} minutes, cost {dollars(projection['projected_cost_usd'])}; "
            "set-up and evaluation come on top.",
            "bold",
        )


def print_estimate(result: dict[str, Any], terminal: Terminal) -> None:
    work = result["workload"]
    many = f"{work['runs']} runs on {work['workers']} worker(s), each of " * (work["runs"] > 1)
    terminal.say(
        f"Projections for {many}{work['steps']:,} steps of {work['batch_tokens']:,} tokens, "
        "set-up and evaluation included:",
        "bold",
    )
    print_quotes(result["estimates"][:MOST_QUOTES], terminal)
    for row in result["estimates"][:1] if many else []:
        parts = ", ".join(f"{name} {duration(seconds)}" for name, seconds in row["parts_s"].items())
        terminal.say(f"The first row's machine time: {parts}.")
    terminal.say(
        f"Spot rows expect {result['preemptions_per_hour']:.2g} preemptions an hour ({result['preemptions_basis']}). "
        "A cloud's total is for a managed job with its store in S3. `nanochat prices` shows the sources."
    )


def print_quotes(quotes: list[dict[str, Any]], terminal: Terminal) -> None:
    parts = ("transfer", "disk", "controller", "lost")
    rows = [
        [
            f"{row['cloud']} {row['gpus']} x {row['gpu']}",
            row.get("region", ""),
            row["market"],
            dollars(row["price_per_hour"]),
            f"{row['step_s']:.3f} s",
            duration(row["wall_s"]),
            *(dollars(row[f"{part}_usd"]) for part in parts),
            dollars(row["cost_usd"]) + " + transfer" * (row["transfer_usd"] is None) + " *" * bool(row["over_budget"]),
            row["basis"],
        ]
        for row in quotes
    ]
    terminal.table(["machine", "region", "market", "an hour", "step", "time", *parts, "total", "speed from"], rows)
    if any(UNMEASURED in row["basis"] for row in quotes):
        note = f"A projected speed is counted from the step's FLOPs and bytes; {UNMEASURED} for that card and size."
        terminal.say(note)
    if any(row["over_budget"] for row in quotes):
        terminal.say("* The run would stop unfinished at --max-dollars or --max-hours.")


def print_comparison(result: Comparison, terminal: Terminal) -> None:
    header, *rows = comparison_table(result["groups"])
    terminal.table(header, rows)
    terminal.say(COMPARISON_KEY)
    if result["groups"][1:]:
        terminal.say(f"The lowest val_bpb is that of {result['best']}.", "bold")
    for basis in {group["core_basis"] for group in result["groups"]} - {None}:
        terminal.say(f"CORE is on {basis}. Scores on other examples are left out.")
    terminal.say("")
    _print_what_was_spent(result["groups"], terminal)
    if any(not group["comparable"] for group in result["groups"]):
        terminal.say("Not comparable: validated on other rows (other text, context or --eval-tokens).")
    for name, reason in result["left_out"].items():
        terminal.say(f"Left out {name}: {reason}.")


def _print_what_was_spent(groups: list[Group], terminal: Terminal) -> None:
    def times(ratio: Ratio | None) -> str:
        if not ratio:
            return "-"
        if ratio["low"] is ratio["high"] is None:
            return f"{ratio['value']:.2f}x (needs more seeds)"
        return f"{ratio['value']:.2f}x ({figure(ratio['low'], '.2f', '?')} to {figure(ratio['high'], '.2f', '?')})"

    header = ["group", "parameters", "tokens", "FLOPs", "training time", "training cost", "one-off cost"]
    rows = [
        [
            group["label"],
            *(figure(group[name], ".3g") for name in SIZES),
            duration(seconds) if (seconds := group["training_s"]["mean"]) is not None else "-",
            *(dollars(each["mean"]) for each in (group["training_usd"], group["one_off_usd"])),
        ]
        for group in groups
    ]
    terminal.table(header, rows)
    terminal.say("One-off costs are data and compilation, which later runs find in the cache. The frontier omits them.")
    if gains := [[each["label"], *map(times, gain.values())] for each in groups if (gain := each["multiplier"])]:
        terminal.say("\nFor the same val_bpb, the baseline needs this many times the:", "bold")
        terminal.table(["group", "compute", "training time", "training cost"], gains)
        terminal.say("Ranges are 95% intervals. A dash means no price, or a val_bpb far from the baseline's horizons.")


def print_fit(result: dict[str, Any], terminal: Terminal) -> None:
    def prediction(of: dict[str, Any]) -> str:
        low, high = of["predicted_range"]
        return f"val_bpb {of['predicted_val_bpb']:.4f}, with a 90% range of {low:.4f} to {high:.4f}"

    fit = result["fit"]
    terminal.say(f"\nFitted to {len(fit['runs'])} runs, which lie within {fit['worst_miss']:.2%} of the fit.")
    for name, reason in fit["left_out"].items():
        terminal.say(f"Left out {name}: {reason}.")
    asked = f"depth {result['depth']} and {result['tokens']:.3g} tokens"
    terminal.say(f"Predicted for {asked}: {prediction(result)}.", "bold")
    if best := result.get("recommended"):
        terminal.say(
            f"\nThe cheapest way to the target is depth {best['depth']} for {best['num_iterations']:,} steps: "
            f"{prediction(best)}.\nIt is projected to take {duration(best['wall_s'])} and cost "
            f"{dollars(best['cost_usd'])} on {best['machine']}.",
            "bold",
        )
        terminal.say(best["command"])
