// Runs before MLflow's pages. They forget a saved view on Back or a reload, but keep the browser's own layout,
// so each experiment's view is made that layout. The keys are internal to MLflow; the browser tests hold them.
"use strict";
(async () => {
  const then = document.currentScript.dataset.then;
  const stored = (key) => JSON.parse(localStorage.getItem(key));
  const store = (key, value) => localStorage.setItem(key, JSON.stringify(value));

  async function search(what, asked) {
    const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(asked) };
    const response = await fetch(`ajax-api/2.0/mlflow/${what}/search`, request);
    if (!response.ok) throw new Error(await response.text());
    return (await response.json())[what] ?? [];
  }

  // Only what is new in the view is applied, so the user's own sorting, widths, columns and charts stay.
  function adopt(id, view) {
    const key = `MLflowLocalStorage-1.1-ExperimentPage-${JSON.stringify([id])}-ReactComponentState`;
    const layout = stored(key) ?? {}, before = stored(`nanochat-view-${id}`) ?? {};
    const name = (item) => item.uuid ?? item;
    for (const [part, value] of Object.entries(view)) {
      if (part in layout && JSON.stringify(value) === JSON.stringify(before[part])) continue;
      const ours = Array.isArray(value) && [...value, ...(before[part] ?? [])].map(name);
      const isTheirs = (item) => !ours.includes(name(item)) && !(!before[part] && /^attributes\./.test(item));
      layout[part] = ours ? [...value, ...(layout[part] ?? []).filter(isTheirs)] : value;
    }
    store(key, layout);
    store(`nanochat-view-${id}`, view);
  }

  // A sweep's names differ at their ends, so a long one loses its start. The marks keep its characters in order.
  const names = `:is(.ag-cell a[href*="/runs/"] span, [data-testid="experiment-view-compare-runs-card"] svg + span)`;
  let style = `${names} { direction: rtl } ${names}::before, ${names}::after { content: "\\200e" / "" }`;
  // A view cannot name a chart that has a metric as its x-axis.
  const byDollars = `[data-testid="experiment-view-compare-runs-card"]:has(.xtitle[data-unformatted^="cost_usd"])`;
  style += `${byDollars} h4::after { content: " against dollars" }`;
  document.head.append(Object.assign(document.createElement("style"), { textContent: style }));

  try {
    // Or a run's page would turn to GenAI mode, and the Assistant would open over half of the table.
    const defaults = { workflowType: "machine_learning", "assistant.fab.autoOpenedOnFirstLoad": true };
    if (!stored("nanochat-landed")) defaults["assistant.panelOpen"] = false;
    for (const [key, value] of Object.entries(defaults)) store(`mlflow.${key}_v1`, value);
    store("nanochat-landed", true);

    const ids = [];
    for (const { experiment_id: id, tags } of await search("experiments", { max_results: 1000 })) {
      const view = tags?.find((tag) => tag.key === "mlflow.sharedViewState.board");
      if (!view) continue;
      const { name, createdAt, state, ...layout } = JSON.parse(view.value);
      adopt(id, layout);
      ids.push(id);
    }
    let address = location.hash.replace(/&viewStateShareKey=board\b/, "");
    if (!address && ids.length) {
      const [newest] = await search("runs", { experiment_ids: ids, max_results: 1 });
      address = `#/experiments/${newest?.info.experiment_id ?? ids[0]}/runs`;
    }
    if (address) history.replaceState(history.state, "", address);
  } finally {
    document.head.append(Object.assign(document.createElement("script"), { src: then }));
  }
})();

// The link that a run prints, pasted into an open tab, loads no page.
addEventListener("hashchange", (event) => {
  if (!/&viewStateShareKey=board$/.test(event.newURL)) return;
  history.replaceState(history.state, "", event.newURL);
  location.reload();
});
