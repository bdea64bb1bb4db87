// Draws the pictures that picture.py lays out. Widths are percentages, so they follow the window's.
import { html, legend, svg, tag } from "./dom.js";
import { count, oneLine } from "./format.js";

const ROW = 24;
const GAP = 3;
const AXIS = 20;

function axis(nTokens, height, place) {
  const rough = Math.max(1, nTokens / 6);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const ticks = [];
  for (let position = 0; position < 0.95 * nTokens; position += step) {
    const x = place(position);
    ticks.push(svg("line", { x1: x, x2: x, y1: 0, y2: height + AXIS }), svg("text", { x, dx: 4, y: height + AXIS - 5 }, count(position)));
  }
  return svg("g", { class: "axis" }, ticks);
}

function drawBlock(block, nTokens, place, open) {
  const { begin, end, entry } = block;
  const height = block.rows * ROW - GAP;
  const rectangle = (kind, from, to) => to > from && svg("rect", { class: kind, x: place(from), width: place(to - from), height });
  const firstRaw = end - block.hot_tokens;
  const text = oneLine(block.text);
  const title = `Tokens ${count(begin)} to ${count(end)}: ${text}`;
  const attributes = { class: entry ? "block entry" : "block", transform: `translate(0 ${block.row * ROW})` };
  return svg("g", entry ? { ...attributes, click: () => open(entry) } : attributes,
    svg("title", {}, title),
    rectangle("compressed", begin, firstRaw),
    rectangle("raw", firstRaw, end),
    svg("line", { x1: place(begin), x2: place(begin), y1: 0, y2: height }),
    // An inner <svg> clips its text. Nothing lies to the right of a leaf, so its text may run on.
    svg("svg", { x: place(begin), width: place((block.is_leaf ? nTokens : end) - begin), height },
      svg("text", { x: 7, y: (ROW - GAP) / 2 }, text)));
}

function drawPicture(picture, open) {
  const nTokens = Math.max(1, ...picture.blocks.map((block) => block.end));
  const place = (position) => `${(100 * position) / nTokens}%`;
  const height = picture.rows * ROW;
  return html("figure", {},
    html("figcaption", {},
      html("b", {}, picture.model),
      picture.namespace !== null && tag(`namespace ${picture.namespace.slice(0, 6)}`),
      picture.approximate && tag("approximate")),
    svg("svg", { width: "100%", height: height + AXIS, role: "img", "aria-label": "The trie of the prompts in the table below" },
      axis(nTokens, height, place),
      picture.blocks.map((block) => drawBlock(block, nTokens, place, open))));
}

// `open` takes the id of an entry that was clicked.
export const drawTrie = (pictures, open) => pictures.length > 0 && [
  ...pictures.map((picture) => drawPicture(picture, open)),
  html("div", { class: "heading" },
    html("p", { class: "muted" }, "The trie, by token position. Each row is a prompt, and a block that spans rows is stored once."),
    legend([["compressed", "compressed"], ["raw", "raw"]])),
];
