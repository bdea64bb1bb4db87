// Builds elements. A string always becomes a text node, so stored text is never parsed as markup.

export const byId = (id) => document.getElementById(id);

// An attribute whose value is a function is an event's listener. Children that are null or false are left out.
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") {
      element.addEventListener(name, value);
    } else {
      element.setAttribute(name, value);
    }
  }
  element.append(...children.flat().filter((child) => child !== null && child !== false));
  return element;
}

export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const tag = (text, kind = "") => html("span", { class: `tag ${kind}` }, text);

// `parts` are [class, amount] pairs.
export function bar(parts, total) {
  const pieces = parts.filter(([, amount]) => amount > 0).map(([kind, amount]) => {
    const piece = html("span", { class: kind });
    piece.style.width = `${Math.min(100, (100 * amount) / total)}%`;
    return piece;
  });
  return html("span", { class: "bar", "aria-hidden": true }, pieces);
}

// `items` are [class, text] pairs.
export const legend = (items) =>
  html("ul", { class: "legend" }, items.map(([kind, text]) => html("li", {}, html("i", { class: kind }), text)));

const shownData = new WeakMap();

// Replaces an element's children by render(data), unless it shows that data already: a refresh must not disturb a
// selection. The focus goes to the new element that has the same data-focus.
export function show(element, data, render) {
  const serialized = JSON.stringify(data);
  if (shownData.get(element) === serialized) {
    return;
  }
  shownData.set(element, serialized);
  const focus = element.contains(document.activeElement) && document.activeElement.dataset.focus;
  element.replaceChildren();
  fill(element, {}, [render(data)]);
  if (focus) {
    element.querySelector(`[data-focus="${CSS.escape(focus)}"]`)?.focus({ preventScroll: true });
  }
}

// `list` is one page of a list, as the server gives it.
export function showPager(element, list, goToPage) {
  const { page, first, total } = list;
  const last = first + list.items.length;
  const button = (symbol, label, target, exists) =>
    html("button", {
      "aria-label": label,
      "aria-disabled": !exists,
      "data-focus": label,
      click: () => exists && goToPage(target),
    }, symbol);
  show(element, [page, last, total], () => total > list.items.length && [
    html("span", { class: "muted" }, `${first + 1}–${last} of ${total.toLocaleString()}`),
    button("‹", "Previous page", page - 1, page > 0),
    button("›", "Next page", page + 1, last < total),
  ]);
}
