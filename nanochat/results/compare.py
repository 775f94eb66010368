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
from nanochat.results.core_results import core_basis, thoroughness
from nanochat.results.summary import Summary, trained_attempts
from nanochat.results.verdict import ALPHA, Multiplier, Outcome, Verdict, judge, multiplier
from nanochat.store.records import Settings
from nanochat.store.storage import fingerprint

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
    seeds: list[str]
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
    tokens: int | None  # not known of an import
    flops: int | None
    multiplier: Multiplier | None
    comparable: bool
    compute_ratio: float | None  # its FLOPs over the baseline's
    verdict: str  # and the other fields of a Verdict
    difference: float | None
    difference_interval: float | None
    p_value: float | None
    paired: bool
    more_seeds: int | None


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
    usable = {run["name"]: run for run in summaries if run["name"] not in left_out}
    if not usable:
        raise UserError("There is no finished run with a final val_bpb to compare. `nanochat runs` lists the runs.")

    grouped = defaultdict[tuple[tuple[str, Any], ...], dict[str, Summary]](dict)  # by settings, and then by seed
    for name, settings in _group_settings(usable, ignore).items():
        first = grouped[tuple(settings.items())].setdefault(_seed(usable[name]), usable[name])["name"]
        if first != name:
            left_out[name] = f"it repeats the settings and seed of {first}"
            baseline = first if baseline == name else baseline
    identities, fullest = list(map(dict, grouped)), max(map(_core_protocol, usable.values()))
    names = dict.fromkeys(name for each in identities for name in each if name != "val_rows")
    differing = [name for name in names if len({each.get(name) for each in identities}) > 1]
    groups = [
        _group({name: each.get(name) for name in differing}, list(runs.values()), fullest, code_names)
        for each, runs in zip(identities, grouped.values(), strict=True)
    ]
    base = next((group for group in groups if baseline in (None, group["label"], *group["runs"])), None)
    if base is None:
        labels = "; ".join(group["label"] for group in groups)
        raise UserError(f"--baseline {baseline} is neither a finished run here nor one of: {labels}.")

    _add_verdicts(groups, base, usable)
    _add_multipliers(groups, base)
    best = math.inf
    for _, val_bpb, group in sorted(priced(groups), key=lambda point: point[:2]):
        group["on_frontier"], best = val_bpb < best, min(best, val_bpb)
    groups.sort(key=lambda group: (not group["comparable"], group["val_bpb"]["mean"]))
    base_first = sorted(groups, key=lambda group: group is not base)
    return {"baseline": base["label"], "best": groups[0]["label"], "groups": base_first, "left_out": left_out}


def _group_settings(runs: Mapping[str, Summary], ignore: Collection[str]) -> dict[str, Settings]:
    """For each run, what the others of its group must share."""
    recipes, lengths, ways = {}, list[int](), defaultdict(set)
    for name, run in runs.items():
        recipes[name] = recipe = {key: value for key, value in recipe_of(run).items() if key not in ignore}
        if "lr_frac" in recipe and "num_iterations" in recipe:  # a seed changes the packing, and so an epoch's steps
            steps = recipe["num_iterations"]
            lengths.append(next((each for each in lengths if abs(each - steps) <= 1 + steps / 200), steps))
            recipe["num_iterations"] = lengths[-1]
        ways[str(recipe), _seed(run)].add(str(_execution(run)))
    # How a run executed tells groups apart only if that is what was varied: some seed was run in two ways.
    if any(len(each) > 1 for each in ways.values()):
        return {name: recipes[name] | _execution(run) for name, run in runs.items()}
    return recipes


def _add_verdicts(groups: list[Group], base: Group, runs: Mapping[str, Summary]) -> None:
    def by_seed(group: Group) -> dict[str, float]:
        return dict(zip(group["seeds"], group["val_bpb"]["values"], strict=True))

    margins = [(group, _text_margin(runs[group["runs"][0]], runs[base["runs"][0]])) for group in groups]
    tests = sum(margin is not None and group is not base and len(group["runs"]) > 1 for group, margin in margins)
    for group, margin in margins:
        if group is base or margin is None:
            verdict = Verdict("baseline" if group is base else "not comparable")
        else:
            verdict = judge(by_seed(group), by_seed(base), max(tests, 1), margin)
        group |= cast(Group, verdict._asdict())
        group["comparable"] = margin is not None
        group["compute_ratio"] = group["flops"] / base["flops"] if group["flops"] and base["flops"] else None


def _add_multipliers(groups: list[Group], base: Group) -> None:
    """Against the baseline's own horizons, where it has several."""

    def but_the_horizon(group: Group) -> Settings:  # a longer run may take more shards of the same data
        settings = {name: value for name, value in group["settings"].items() if name not in LENGTH}
        return settings | {"data": str(settings.get("data")).rpartition("@")[0], "rows": group["comparable"]}

    def outcome(group: Group) -> Outcome:
        spent = {"time": group["training_s"]["values"], "money": group["training_usd"]["values"]}
        return Outcome(group["val_bpb"]["values"], {"compute": [group["flops"] or 0], **spent})

    ladder = [group for group in groups if but_the_horizon(group) == but_the_horizon(base)]
    has_horizons = len({group["tokens"] for group in ladder}) > 1
    for group in groups:
        same_start = group["settings"].get("from") == base["settings"].get("from")  # or one has had a head start
        same_start &= group["compute_ratio"] is not None
        is_variant = has_horizons and same_start and group["comparable"] and group not in ladder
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

    def text(of: Summary) -> list[object]:
        packing, experiment = (of["data"] or {}).get("packing"), of["experiment"]
        return [_split(of), of["source"], packing, experiment.get("max_seq_len"), experiment.get("eval_tokens")]

    data: list[Any] = [each["data"] or {} for each in (run, base)]
    same_tokenizer = data[0].get("tokenizer_sha256") == data[1].get("tokenizer_sha256")
    if text(run) != text(base) or same_tokenizer or not all("val_rows" in each for each in data):
        return None
    sizes = sorted(each["val_rows"] * each["bytes_per_token"] * run["experiment"]["max_seq_len"] for each in data)
    return 2 * DOCUMENT_SPREAD * (base["val_bpb"] or 0) * math.sqrt(DOCUMENT_BYTES * (sizes[1] - sizes[0])) / sizes[1]


def _execution(run: Summary) -> Settings:
    if not trained_attempts(run):
        return {}
    attempt, choices = trained_attempts(run)[-1]
    used = {name: choices.get(name) for name in ("hardware", "processes", "compile", "cuda_graphs")}
    return used | {name: attempt["execution"].get(name) for name in ("attention", "kernels", "device_batch_size")}


def _val_rows(run: Summary) -> str | None:
    return (run["data"] or run["scored_on"]).get("val_rows_sha256")


def _split(run: Summary) -> str:
    return split_rule(run["experiment"], run["data"] or run["scored_on"])


def _core_protocol(run: Summary) -> tuple[Any, ...]:
    """Greater is more thorough. Scores on other tasks or examples neither average nor compare."""
    result = run["core_result"]
    return (*thoroughness(result), sorted(result["tasks"])) if result and result["step"] == run["step"] else ()


def _group(settings: Settings, runs: list[Summary], core_protocol: object, code_names: Mapping[str, str]) -> Group:
    shown = dict(settings)
    if "code" in shown:
        shown["code"] = code_names.get(runs[0]["name"], shown["code"])
    parts, plan, core = [run["ledger"]["parts"] for run in runs], runs[0]["plan"], runs[0]["core_result"]
    has_core = all(_core_protocol(run) == core_protocol != () for run in runs)
    tokens = (plan["num_iterations"] - runs[0]["experiment"].get("first_step", 0)) * plan["total_batch_size"]
    is_known = runs[0]["source"] != "imported"
    return {
        "label": " ".join(f"{name}={value}" for name, value in shown.items()) or "all",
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
        "training_s": _spread([each["training"]["seconds"] if is_known else None for each in parts]),
        "training_usd": _spread([each["training"]["usd"] for each in parts]),
        "one_off_usd": _spread([total([each["data"]["usd"], each["compile"]["usd"]]) for each in parts]),
        "ancestors_usd": _spread([run["parent"]["cost_usd"] if run["parent"] else 0.0 for run in runs]),
        "params": plan["total_params"],
        "tokens": tokens if is_known else None,
        "flops": tokens * plan["flops_per_token"] if is_known else None,
    }


def _spread(values: list[Any]) -> Spread:
    from scipy.special import stdtrit

    if None in values:
        return {"mean": None, "interval": None, "values": []}
    interval = None
    if len(values) > 1:
        interval = float(stdtrit(len(values) - 1, 1 - ALPHA / 2)) * statistics.stdev(values) / math.sqrt(len(values))
    return {"mean": statistics.fmean(values), "interval": interval, "values": values}
