// The list of recent requests. Each opens on its reason, and a miss on the two texts.
import { ask } from "./api.js";
import { bar, byId, html, tag } from "./dom.js";
import { count, duration, visible, when } from "./format.js";

// For each reason in the log, its label and what it means.
const REASONS = {
  hit: ["Hit", "Nothing that was stored for this prompt went unused."],
  empty: ["Nothing stored", "Nothing was stored for this model with these settings and this namespace."],
  differs: ["Differs", "KV depends on all the tokens before it, so nothing after the first difference can be reused exactly."],
  no_checkpoint: ["No checkpoint", "More of the prompt was stored, but this model's state can only be restored at a checkpoint."],
  prefill_sooner: ["Prefill was sooner", "More of the prompt was stored, but evaluating it was quicker than restoring it."],
  unreadable: ["Unreadable", "A stored file could not be used. The host's log names it, and kvseq cache verify repairs the store."],
  refreshed: ["Refreshed", "The approximate KV had grown too stale, so it was evaluated again."],
  not_cached: ["Not cached", "The host did not ask the cache for this request."],
};

const MISSING = {
  prefix: "The prompts that met here have been evicted or removed. The log itself holds no text.",
  model: "The model's file has gone, so its tokens cannot be shown as text. kvseq dashboard -m names its new place.",
  stored: "No earlier prompt that goes on from here is in the store. It may have been evicted or removed.",
  prompt: "This request's text is not in the store: it has not been saved yet, or was evicted or removed. The log itself holds no text.",
  approximate: "A request that reuses approximate KV is not stored whole, and the log itself holds no text.",
};

// A new question differs from the stored ones too, and that is no cause for alarm.
const isCostly = (request) => request.tokens_evaluated > request.prompt_tokens / 5;

function side(title, comparison, name, ifMissing) {
  const runs = comparison[name];
  const text = runs && html("pre", {},
    html("span", { class: "muted" }, comparison.before),
    html("span", { class: "fork" }),
    runs.map(([words, differs]) => (differs && words ? html("mark", {}, visible(words)) : words)));
  return html("div", { class: `side ${name}` }, html("h3", {}, title), text ?? html("p", {}, ifMissing));
}

function advice(request, comparison) {
  if (comparison.is_same_text) {
    return "The text is the same here, but it was split into other tokens, or has other media.";
  }
  if (!comparison.agrees_later || !isCostly(request)) {
    return null;
  }
  const finding = comparison.alternatives > 1
    ? `This place keeps changing: ${count(comparison.alternatives)} earlier prompts go on from it in other ways.`
    : "What follows is the same, yet was evaluated again.";
  return `${finding} Move what changes to the prompt's end, or accept approximate KV with reuse_edits.`;
}

async function sideBySide(request) {
  try {
    const comparison = await ask(`misses/${encodeURIComponent(request.branch)}`);
    if (comparison.missing) {
      return [html("p", {}, MISSING[comparison.missing])];
    }
    const help = advice(request, comparison);
    return [
      html("div", { class: "sides" },
        side("Stored prompt", comparison, "stored", MISSING.stored),
        side("This request", comparison, "prompt", request.tokens_approximate > 0 ? MISSING.approximate : MISSING.prompt)),
      help ? html("p", { class: "advice" }, help) : "",
    ];
  } catch (error) {
    return [html("p", {}, error.message)];
  }
}

function row(request) {
  const [name, meaning] = REASONS[request.reason] ?? [request.reason, ""];
  const differs = request.reason === "differs" && "position" in request;
  const hasFork = (differs || request.reason === "no_checkpoint") && "branch" in request;
  const kind = request.reason === "hit" ? "hit" : isCostly(request) ? "miss" : "";
  const reused = request.tokens_from_memory + request.tokens_restored;
  const parts = [["memory", request.tokens_from_memory], ["disk", request.tokens_restored], ["evaluated", request.tokens_evaluated]];
  const texts = html("div");
  const details = html("details", { class: "request" },
    html("summary", {},
      html("time", { class: "muted" }, when(request.time)),
      html("span", { class: "name wide-only" }, request.model),
      bar(parts, request.prompt_tokens),
      html("span", { class: "number" }, `${count(reused)} of ${count(request.prompt_tokens)}`),
      html("span", { class: "number muted wide-only" }, request.prefill_seconds_saved >= 0.05 && `${duration(request.prefill_seconds_saved)} saved`),
      html("span", {},
        tag(differs ? `${name} at token ${count(request.position)}` : name, kind),
        request.tokens_approximate > 0 && tag("approximate"))),
    html("div", { class: "opened" }, html("p", {}, meaning), texts, html("p", { class: "muted line" }, request.summary)));
  details.dataset.key = request.key;
  details.addEventListener("toggle", async () => {
    if (details.open && hasFork) {
      texts.replaceChildren(...(await sideBySide(request)));
    }
  });
  return details;
}

// A row stays as it is for as long as it is listed. One that is open also stays when newer ones push it off the page,
// unless the user asked for other requests.
export function showRequests(requests, isNewSelection) {
  const list = byId("requests");
  const listed = new Set(requests.map((request) => request.key));
  const rows = new Map([...list.children].map((element) => [element.dataset.key, element]));
  for (const [key, element] of rows) {
    if (!listed.has(key) && (isNewSelection || !element.open)) {
      element.remove();
    }
  }
  requests.forEach((request, index) => {
    const element = rows.get(request.key) ?? row(request);
    if (list.children[index] !== element) {
      list.insertBefore(element, list.children[index] ?? null);
    }
  });
}
