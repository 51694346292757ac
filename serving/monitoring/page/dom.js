// Elements are built from nodes and strings, never from markup, so that what the server or the
// model says stays text.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

// Rewriting the same text would drop a selection, and make a screen reader say it again.
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

const shown = new WeakMap();

// Rebuilds the children of `target` only when `data` has changed.
export function fill(target, data, build) {
  const signature = JSON.stringify(data);
  if (shown.get(target) === signature) return;
  shown.set(target, signature);
  target.replaceChildren(...build(data));
}
