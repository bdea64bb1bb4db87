// Keeps the page up to date, and passes on what its controls ask for.
import { Locked, ask, takeKeyFromLink } from "./api.js";
import { byId, showPager } from "./dom.js";
import { showEntries } from "./entries.js";
import { showRequests } from "./requests.js";
import { showTotals } from "./totals.js";

const REFRESH_MILLISECONDS = 2000;

const view = { search: "", order: "last_used", entry_page: 0, only_misses: false, request_page: 0 };
let shownRequestView = "";
let latestRefresh = 0;
let timer;
let failedChange = ""; // It stays on the page until the user does something else.

function showState(error) {
  const isLocked = error instanceof Locked;
  const problem = isLocked ? "" : (error?.message ?? failedChange);
  byId("locked").hidden = !isLocked;
  byId("problem").hidden = !problem;
  if (byId("problem").textContent !== problem) {
    byId("problem").textContent = problem;
  }
  byId("status").textContent = error ? "Not updating" : "Live";
  byId("status").classList.toggle("live", !error);
  if (isLocked || !error) {
    document.querySelector("main").hidden = isLocked;
  }
}

function showEmpty(id, list, message) {
  byId(id).hidden = list.total > 0;
  byId(id).textContent = message;
}

function showOverview({ stats, requests, entries, pictures }) {
  view.request_page = requests.page;
  view.entry_page = entries.page;
  const requestView = `${view.only_misses} ${view.request_page}`;
  showTotals(stats);
  showRequests(requests.items, requestView !== shownRequestView);
  shownRequestView = requestView;
  showEntries(entries.items, pictures, changeEntry);
  showPager(byId("request-pages"), requests, (page) => changeView({ request_page: page }));
  showPager(byId("entry-pages"), entries, (page) => changeView({ entry_page: page }));
  showEmpty("no-requests", requests, view.only_misses ? "No recent request missed." : "No requests yet. Each one appears here when it ends.");
  showEmpty("no-entries", entries, view.search ? "No stored prompt has that at its start, at its end or after a fork."
    : `Nothing is stored in ${stats.directory} yet. Send a request through kvseq serve, llama-server --kvseq or pykvseq.attach().`);
}

async function refresh() {
  clearTimeout(timer);
  const thisRefresh = ++latestRefresh;
  const reply = await ask(`overview?${new URLSearchParams(view)}`).catch((error) => error);
  if (thisRefresh !== latestRefresh) {
    return;
  }
  timer = setTimeout(() => document.hidden || refresh(), REFRESH_MILLISECONDS);
  const error = reply instanceof Error ? reply : null;
  if (!error) {
    showOverview(reply);
  }
  showState(error);
}

function changeView(changes) {
  Object.assign(view, changes);
  failedChange = "";
  refresh();
}

async function changeEntry(id, action) {
  failedChange = await ask(`entries/${id}/${action}`, "POST").then(() => "", (error) => `Could not ${action} it: ${error.message}`);
  refresh();
}

function start() {
  takeKeyFromLink();
  // A browser may have kept the controls' values over a reload.
  changeView({ search: byId("search").value, order: byId("order").value, only_misses: byId("only-misses").checked });
}

byId("search").addEventListener("input", (event) => changeView({ search: event.target.value, entry_page: 0 }));
byId("order").addEventListener("change", (event) => changeView({ order: event.target.value, entry_page: 0 }));
byId("only-misses").addEventListener("change", (event) => changeView({ only_misses: event.target.checked, request_page: 0 }));
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target !== byId("search")) {
    event.preventDefault();
    byId("search").focus();
  }
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
window.addEventListener("hashchange", start);
start();
