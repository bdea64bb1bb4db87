// The figures of `kvseq cache stats`.
import { bar, byId, html, legend, show } from "./dom.js";
import { count, counted, duration, percent, size } from "./format.js";

const figure = (title, value, note) => [
  html("h2", {}, title),
  html("p", { class: "figure" }, html("b", {}, value), " ", html("span", { class: "muted" }, note)),
];

function hitRate(stats) {
  const rate = stats.token_hit_rate;
  if (rate === null) {
    return figure("Token hit rate", "–", "no requests yet");
  }
  // tokens_restored may also count requests from before prompt_tokens was counted.
  const restored = Math.max(0, Math.round(rate * stats.prompt_tokens) - stats.tokens_from_memory);
  const parts = [
    ["memory", stats.tokens_from_memory, "from memory"],
    ["disk", restored, "from disk"],
    ["evaluated", stats.tokens_evaluated, "evaluated"],
  ];
  return [
    ...figure("Token hit rate", percent(rate), `of ${counted(stats.prompt_tokens, "prompt token")}`),
    bar(parts, stats.prompt_tokens),
    legend(parts.map(([kind, tokens, words]) => [kind, `${count(tokens)} ${words}`])),
  ];
}

const timeSaved = (stats) => [
  ...figure("Time saved", duration(stats.prefill_seconds_saved), "of prefill"),
  html("p", { class: "muted" }, `${counted(stats.requests, "request")}. The disk had ${counted(stats.hits, "hit")} and ${counted(stats.misses, "miss", "misses")}.`),
];

const tiers = (raw, compressed) => [["compressed", compressed], ["raw", raw]];

function store(stats) {
  const compressed = stats.models.reduce((sum, model) => sum + model.compressed_bytes, 0);
  const rawCap = stats.max_hot_bytes ? `, of ${size(stats.max_hot_bytes)}` : "";
  return [
    ...figure("Store", size(stats.bytes), stats.max_bytes ? `of its cap of ${size(stats.max_bytes)}` : ""),
    bar(tiers(stats.hot_bytes, compressed), stats.max_bytes),
    legend([["compressed", `${size(compressed)} compressed`], ["raw", `${size(stats.hot_bytes)} raw${rawCap}`]]),
  ];
}

// The sentence has commands between backticks.
const withCode = (sentence) => sentence.split("`").map((part, index) => (index % 2 ? html("code", {}, part) : part));

function models([all, cap]) {
  const largest = Math.max(...all.map((model) => model.hot_bytes + model.compressed_bytes));
  return all.map((model) =>
    html("div", { class: "model" },
      html("div", {},
        html("b", {}, model.model),
        html("div", { class: "muted" }, `${percent((model.hot_bytes + model.compressed_bytes) / cap)} of the cap`)),
      html("div", {},
        bar(tiers(model.hot_bytes, model.compressed_bytes), largest),
        legend(tiers(model.hot_bytes, model.compressed_bytes).map(([tier, bytes]) => [tier, `${size(bytes)} ${tier}`]))),
      html("span", { class: "calibration" }, withCode(model.calibration))));
}

export function showTotals(stats) {
  show(byId("hit-rate"), stats, hitRate);
  show(byId("time-saved"), stats, timeSaved);
  show(byId("store"), stats, store);
  show(byId("models").lastElementChild, [stats.models, stats.max_bytes], models);
  show(byId("directory"), stats.directory, (directory) => directory);
  byId("models").hidden = stats.models.length === 0;
}
