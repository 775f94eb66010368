"""Groups runs by what differs between them, and says which differences the seeds support."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Final, TypedDict, cast

from costs.ledger import total
from nanochat.config import HORIZON, Experiment
from nanochat.data.holdout import BY_POSITION, split_rule
from nanochat.errors import UserError
from nanochat.results.core_results import CORE_TASKS, core_basis
from nanochat.results.multiplier import Multiplier, Outcome, multiplier
from nanochat.results.summary import Summary, trained_attempts
from nanochat.results.verdict import ALPHA, Verdict, judge
from nanochat.store.records import Settings
from nanochat.store.storage import fingerprint

MEASURES: Final = ("val_bpb", "core", "wall_s", "cost_usd", "training_s", "training_usd", "one_off_usd")
SIZES: Final = ("params", "tokens", "flops")
DOCUMENT_BYTES, DOCUMENT_SPREAD = 2000, 0.2  # assumed: a document's size, and how much its val_bpb varies, as a share
LENGTH: Final = (*HORIZON, "num_data_shards")


class Spread(TypedDict):
    mean: float | None
    interval: float | None  # half the width of the mean's 95% interval
    values: list[float]


class Group(TypedDict, total=False):
    """Runs that differ only in their seed."""

    label: str
    settings: Settings
    runs: list[str]
    val_rows_sha256: str | None
    split: str  # the rule that held those rows out
    on_frontier: bool
    val_bpb: Spread
    core: Spread
    wall_s: Spread
    cost_usd: Spread
    training_s: Spread  # of the steps alone
    training_usd: Spread
    one_off_usd: Spread  # data and compilation, which later runs find in the cache
    ancestors_usd: Spread  # of a branch
    core_basis: str | None  # the tasks and examples behind `core`
    params: int
    tokens: int
    flops: int
    multiplier: Multiplier | None
    comparable: bool
    difference: float | None
    difference_interval: float | None  # half its width
    paired: bool
    p_value: float | None
    verdict: str
    more_seeds: int | None  # that would probably settle it, if the difference is what it seems
    compute_ratio: float  # its FLOPs over the baseline's
    seeds: list[str]


class Comparison(TypedDict):
    baseline: str
    best: str
    groups: list[Group]
    left_out: dict[str, str]


def compare(
    summaries: Sequence[Summary], baseline: str | None, ignore: Collection[str] = (), code_names: Mapping[str, str] = {}
) -> Comparison:
    """The baseline is the group of the named run, or the group with that label, or else the first.

    `code_names` has, by run, what to call its code.
    """
    left_out = {run["name"]: reason for run in summaries if (reason := why_unusable(run))}
    usable = [run for run in summaries if run["name"] not in left_out]
    fullest = max((_core_protocol(run) for run in usable), default=())

    def identity(run: Summary) -> Settings:
        recipe = {name: value for name, value in recipe_of(run).items() if name not in ignore}
        if "lr_frac" in recipe and "num_iterations" in recipe:  # a seed changes the packing, and so an epoch's steps
            steps = recipe["num_iterations"]
            lengths.append(next((each for each in lengths if abs(each - steps) <= 1 + steps / 200), steps))
            recipe["num_iterations"] = lengths[-1]
        return recipe

    lengths, repeats = list[int](), dict[str | None, str]()

    # How a run executed tells groups apart only if that is what was varied: some seed was run in two ways.
    ways = defaultdict(set)
    for run in usable:
        ways[str(identity(run)), _seed(run)].add(str(_execution(run)))
    by_execution = any(len(each) > 1 for each in ways.values())
    grouped = defaultdict[tuple[tuple[str, Any], ...], dict[str, Summary]](dict)
    for run in usable:
        key = tuple((identity(run) | (_execution(run) if by_execution else {})).items())
        if (first := grouped[key].setdefault(_seed(run), run)) is not run:
            repeats[run["name"]] = first["name"]
            left_out[run["name"]] = f"it repeats the settings and seed of {first['name']}"
    if not grouped:
        raise UserError("There is no finished run with a final val_bpb to compare. `nanochat runs` lists the runs.")

    identities = [dict(key) for key in grouped]
    differing = [
        name
        for name in dict.fromkeys(name for each in identities for name in each)
        if len({each.get(name) for each in identities}) > 1
    ]
    groups = [
        _group({name: each.get(name) for name in differing}, list(runs.values()), fullest)
        for each, runs in zip(identities, grouped.values(), strict=True)
    ]
    for group in (group for group in groups if "code" in differing and group["runs"][0] in code_names):
        group["label"] = group["label"].replace(
            f"code={group['settings']['code']}", f"code={code_names[group['runs'][0]]}"
        )
    baseline = repeats.get(baseline, baseline)
    base = next((group for group in groups if baseline in (None, group["label"], *group["runs"])), None)
    if base is None:
        raise UserError(
            f"--baseline {baseline} is neither a finished run here nor one of: {'; '.join(g['label'] for g in groups)}."
        )

    by_name = {run["name"]: run for run in usable}
    margins = [_text_margin(by_name[group["runs"][0]], by_name[base["runs"][0]]) for group in groups]
    tests = sum(
        margin is not None and group is not base and len(group["runs"]) > 1
        for group, margin in zip(groups, margins, strict=True)
    )
    for group, margin in zip(groups, margins, strict=True):
        ours, theirs = (dict(zip(each["seeds"], each["val_bpb"]["values"], strict=True)) for each in (group, base))
        found = (
            Verdict("baseline")
            if group is base
            else Verdict("not comparable")
            if margin is None
            else judge(ours, theirs, max(tests, 1), margin)
        )
        group |= cast(
            Group, asdict(found) | {"comparable": margin is not None, "compute_ratio": group["flops"] / base["flops"]}
        )
    _add_multipliers(groups, base)
    best = math.inf
    for _, val_bpb, group in sorted(priced(groups), key=lambda point: point[:2]):
        group["on_frontier"], best = val_bpb < best, min(best, val_bpb)
    groups.sort(key=lambda group: (not group["comparable"], group["val_bpb"]["mean"]))
    return {
        "baseline": base["label"],
        "best": groups[0]["label"],
        "groups": sorted(groups, key=lambda group: group is not base),
        "left_out": left_out,
    }


def _add_multipliers(groups: list[Group], base: Group) -> None:
    """Against the baseline's own horizons, where it has several."""

    def but_the_horizon(group: Group) -> Settings:  # a longer run may take more shards of the same data
        settings = {name: value for name, value in group["settings"].items() if name not in LENGTH}
        return settings | {"data": str(settings.get("data")).rpartition("@")[0], "rows": group["comparable"]}

    def outcome(group: Group) -> Outcome:
        spent = {"time": group["training_s"]["values"], "money": group["training_usd"]["values"]}
        return Outcome(group["val_bpb"]["values"], {"compute": [group["flops"]], **spent})

    ladder = [group for group in groups if but_the_horizon(group) == but_the_horizon(base)]
    for group in groups:
        same_start = group["settings"].get("from") == base["settings"].get("from")  # or one has had a head start
        same_start &= not group["settings"].get("imported")  # what that took is not known
        is_variant = (
            same_start and group["comparable"] and group not in ladder and len({each["tokens"] for each in ladder}) > 1
        )
        group["multiplier"] = multiplier(list(map(outcome, ladder)), outcome(group)) if is_variant else None


def priced(groups: Sequence[Group]) -> list[tuple[float, float, Group]]:
    """The groups that can stand on the frontier, each after its mean cost and val_bpb."""
    return [
        (statistics.fmean(costs), statistics.fmean(group["val_bpb"]["values"]), group)
        for group in groups
        if group["comparable"] and (costs := costs_from_scratch(group))
    ]


def costs_from_scratch(group: Group) -> list[float]:
    """Of each run, with its ancestors and without one-off costs; none if any is unknown."""
    own, ancestors, once = group["cost_usd"]["values"], group["ancestors_usd"]["values"], group["one_off_usd"]["values"]
    return [a + b - c for a, b, c in zip(own, ancestors, once or [0.0] * len(own), strict=False)]


def why_unusable(run: Summary) -> str | None:
    if run["status"] != "finished":
        return str(run["status"])
    if run["projection"]:
        return "a dry run"
    if run["source"] == "imported":
        return None if run["val_bpb"] else "it has no val_bpb until `nanochat eval --what bpb` has scored it"
    return None if run["val_bpb_step"] == run["num_iterations"] else "it has no val_bpb at its last step"


def recipe_of(run: Summary) -> Settings:
    """All but the seed that can change the result. An edit to the model shows as another `code`."""
    trained = [each for each in trained_attempts(run) if each[0]["to_step"] > each[0]["from_step"]]

    def over_attempts(values: Any) -> str:
        return "+".join(dict.fromkeys(map(str, values)))

    settings = asdict(Experiment()) | run["experiment"]  # a setting newer than the run had its default
    identity = {name: value for name, value in settings.items() if name != "seed"}
    if run["parent"]:  # branches of runs that differ only in their seed belong together
        identity = {name: value for name, value in identity.items() if not name.startswith("base_")}
        identity["from"] = f"{run['parent']['recipe']}@{run['parent']['step']}"
        identity |= {"moments": "fresh"} if run["parent"].get("fresh_moments") else {}
    if run["source"] == "imported":  # its training is not known, so it is no other run's repeat
        identity["imported"] = run["name"]
    codes, text = (attempt["code"] for attempt, _ in trained), run["source"]
    if (data := run["data"]) and "conversations" in data:  # a fine-tune's source follows their order, and so its seed
        text = fingerprint(data["conversations"], data["val_rows_sha256"])
    return identity | {
        "data": f"{identity['data'].rsplit('/', 1)[-1]}@{text[:6]}",
        "val_data": identity.get("val_data") and identity["val_data"].rsplit("/", 1)[-1],
        "code": over_attempts(code.get("training_sha256", code["sha256"])[:7] for code in codes),
        **{name: over_attempts(choices.get(name) for _, choices in trained) for name in ("dtype", "fp8")},
        "val_rows": _val_rows(run),
        **({"split": BY_POSITION} if _split(run) == BY_POSITION else {}),
    }


def _seed(run: Summary) -> str:
    """With that of its first weights, which a fine-tune has from its base."""
    own = run["experiment"]["seed"]
    return f"{own}/{run['parent'].get('model_seed', own) if run['parent'] else own}"


def _text_margin(run: Summary, base: Summary) -> float | None:
    """How far val_bpb may differ because of the text that was scored. None if that is other text altogether.

    Under another tokenizer, the same number of tokens reaches further into the held-out text, or less far.
    """
    if _split(run) == _split(base) and _val_rows(run) == _val_rows(base):
        return 0.0
    ours, theirs = (
        [
            _split(each),
            each["source"],
            (each["data"] or {}).get("packing"),
            *map(each["experiment"].get, ("max_seq_len", "eval_tokens")),
        ]
        for each in (run, base)
    )
    data: list[Any] = [each["data"] or {} for each in (run, base)]
    if (
        ours != theirs
        or data[0].get("tokenizer_sha256") == data[1].get("tokenizer_sha256")
        or "val_rows" not in data[0].keys() & data[1].keys()
    ):
        return None
    sizes = sorted(each["val_rows"] * each["bytes_per_token"] * run["experiment"]["max_seq_len"] for each in data)
    return 2 * DOCUMENT_SPREAD * (base["val_bpb"] or 0) * math.sqrt(DOCUMENT_BYTES * (sizes[1] - sizes[0])) / sizes[1]


def _execution(run: Summary) -> Settings:
    if not trained_attempts(run):
        return {}
    attempt, choices = trained_attempts(run)[-1]
    used = {name: choices.get(name) for name in ("hardware", "processes", "compile", "cuda_graphs")}
    return used | {name: attempt["execution"][name] for name in ("attention", "device_batch_size")}


def _val_rows(run: Summary) -> str | None:
    return (run["data"] or run["scored_on"]).get("val_rows_sha256")


def _split(run: Summary) -> str:
    return split_rule(run["experiment"], run["data"] or run["scored_on"])


def _core_protocol(run: Summary) -> tuple[Any, ...]:
    """Greater is more thorough. Scores on other tasks or examples neither average nor compare."""
    if not (result := run["core_result"]) or result["step"] != run["step"]:
        return ()
    tasks = result["tasks"]
    return len(tasks) == CORE_TASKS, len(tasks), sum(task["examples"] for task in tasks.values()), sorted(tasks)


def _group(settings: Settings, runs: list[Summary], core_protocol: tuple[Any, ...]) -> Group:
    settings.pop("val_rows", None)
    parts, plan, core = [run["ledger"]["parts"] for run in runs], runs[0]["plan"], runs[0]["core_result"]
    has_core = all(_core_protocol(run) == core_protocol != () for run in runs)
    tokens = (plan["num_iterations"] - runs[0]["experiment"].get("first_step", 0)) * plan["total_batch_size"]
    return {
        "label": " ".join(f"{name}={value}" for name, value in settings.items()) or "all",
        "settings": settings,
        "runs": [run["name"] for run in runs],
        "seeds": list(map(_seed, runs)),
        "val_rows_sha256": _val_rows(runs[0]),
        "split": _split(runs[0]),
        "on_frontier": False,
        "val_bpb": _spread([run["val_bpb"] for run in runs]),
        "core": _spread([run["core"] if has_core else None for run in runs]),
        "core_basis": core_basis(core) if core and has_core else None,
        "wall_s": _spread([run["wall_s"] for run in runs]),
        "cost_usd": _spread([run["cost_usd"] for run in runs]),
        "training_s": _spread([each["training"]["seconds"] for each in parts]),
        "training_usd": _spread([each["training"]["usd"] for each in parts]),
        "one_off_usd": _spread([total([each["data"]["usd"], each["compile"]["usd"]]) for each in parts]),
        "ancestors_usd": _spread([run["parent"]["cost_usd"] if run["parent"] else 0.0 for run in runs]),
        "params": plan["total_params"],
        "tokens": tokens,
        "flops": tokens * plan["flops_per_token"],
    }


def _spread(values: list[Any]) -> Spread:
    from scipy.special import stdtrit

    if None in values:
        return {"mean": None, "interval": None, "values": []}
    interval = None
    if len(values) > 1:
        interval = float(stdtrit(len(values) - 1, 1 - ALPHA / 2)) * statistics.stdev(values) / math.sqrt(len(values))
    return {"mean": statistics.fmean(values), "interval": interval, "values": values}
