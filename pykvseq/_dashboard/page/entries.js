// The stored prompts: their picture, their table, and the dialog that shows one whole.
import { ask } from "./api.js";
import { byId, html, show, tag } from "./dom.js";
import { count, counted, oneLine, size, when } from "./format.js";
import { drawTrie } from "./trie.js";

const NO_TEXT = "No text: the model's file has gone";

const dialog = byId("entry");
byId("entry-close").addEventListener("click", () => dialog.close());

async function openDialog(entry, title, change) {
  const text = byId("entry-text");
  byId("entry-title").textContent = title;
  byId("entry-facts").textContent = [entry.id, entry.model, counted(entry.tokens, "token"), entry.level, `${size(entry.bytes)} with what it shares`].join(" · ");
  byId("entry-remove").onclick = () => {
    dialog.close();
    change(entry.id, "remove");
  };
  text.textContent = "";
  dialog.dataset.id = entry.id;
  dialog.showModal();
  const content = await ask(`entries/${entry.id}`).then((report) => report.text ?? NO_TEXT, (error) => error.message);
  if (dialog.dataset.id === entry.id) {
    text.textContent = content;
  }
}

function row(entry, change) {
  const button = (name, label, click) => html("button", { class: name, "data-focus": `${name} ${entry.id}`, click }, label);
  return html("tr", {},
    html("td", { class: "text" },
      html("div", {},
        entry.pinned && tag("pinned", "hit"),
        entry.approximate && tag("approximate"),
        button("preview", entry.text === null ? NO_TEXT : oneLine(entry.text), () => openDialog(entry, "Stored prompt", change)))),
    html("td", { class: "name wide-only" }, entry.model),
    html("td", { class: "number" }, count(entry.tokens)),
    html("td", { class: "number wide-only" }, size(entry.bytes)),
    html("td", { class: "muted wide-only" }, when(entry.last_used)),
    html("td", { class: "actions" },
      button("pin", entry.pinned ? "Unpin" : "Pin", () => change(entry.id, entry.pinned ? "unpin" : "pin")),
      button("remove", "Remove…", () => openDialog(entry, "Remove this prompt?", change))));
}

let shownEntries = [];

// `change` takes an entry's id, and "pin", "unpin" or "remove".
export function showEntries(entries, pictures, change) {
  shownEntries = entries;
  const open = (id) => openDialog(shownEntries.find((entry) => entry.id === id), "Stored prompt", change);
  show(byId("trie"), pictures, () => drawTrie(pictures, open));

  // The other fields are not shown, and some change all the time.
  const rows = entries.map(({ id, model, tokens, level, approximate, bytes, last_used, pinned, text }) =>
    ({ id, model, tokens, level, approximate, bytes, last_used, pinned, text }));
  show(byId("entries").tBodies[0], rows, () => rows.map((entry) => row(entry, change)));
  byId("entries").hidden = entries.length === 0;
}
