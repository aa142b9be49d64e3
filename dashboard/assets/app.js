// Every page works without this script. It adds refreshing, shortcuts and the theme switch.
"use strict";

const root = document.documentElement;
const one = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];

// Set before the first paint, so that the other theme never flashes.
root.dataset.theme = localStorage.getItem("pgwork-theme") ?? "";
root.classList.add("js");

function switchTheme() {
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = dark ? "light" : "dark";
  localStorage.setItem("pgwork-theme", root.dataset.theme);
}

// Makes node look like fresh in place, which keeps focus, scrolling and open <details>.
function patch(node, fresh) {
  if (node.isEqualNode(fresh)) return;
  if (node.nodeName !== fresh.nodeName || node.nodeType !== Node.ELEMENT_NODE) return node.replaceWith(fresh);
  for (const name of node.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (name !== "open" && node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  const old = [...node.childNodes], young = [...fresh.childNodes];
  young.forEach((child, i) => (i < old.length ? patch(old[i], child) : node.append(child)));
  old.slice(young.length).forEach((child) => child.remove());
}

let paused = false;

// Rows must not move under someone who is choosing among them.
const busy = () => paused || one("#live :checked, #live :focus-visible") || !getSelection().isCollapsed;

function show(status, text) {
  one("#refresh").dataset.status = status;
  one("#refresh span").textContent = text;
}

async function refresh() {
  try {
    if (!document.hidden && !busy()) {
      const response = await fetch(location.href, { signal: AbortSignal.timeout(30_000) });
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      if (!response.ok && response.status !== 404) throw new Error(response.statusText);
      if (response.ok && one("#live [role=alert]")) return location.reload();
      if (!busy()) patch(one("#live"), page.querySelector("#live"));
    }
    busy() ? show("paused", "Paused") : show("live", "Live");
  } catch {
    show("stale", "Out of date");
  }
  scheduleRefresh();
}

// The server says how long to wait: longer for a page that costs more, and 0 for never.
function scheduleRefresh() {
  const wait = Number(one("#live").dataset.wait);
  wait ? setTimeout(refresh, wait) : one("#refresh")?.remove();
}

function togglePause() {
  paused = !paused;
  one("#refresh").ariaPressed = paused;
  paused ? show("paused", "Paused") : show("live", "Live");
}

function moveToRow(step) {
  const links = all("#live tbody tr").map((row) => row.querySelector("a")).filter(Boolean);
  const at = links.findIndex((link) => link.closest("tr").contains(document.activeElement));
  links[Math.max(0, Math.min(links.length - 1, at + step))]?.focus();
}

const shortcuts = {
  j: () => moveToRow(1),
  k: () => moveToRow(-1),
  x: () => document.activeElement.closest("tr")?.querySelector("[name=pick]")?.click(),
  "/": () => one("[data-search]")?.focus(),
  t: switchTheme,
  p: () => one("#refresh")?.click(),
  "?": () => one("#help").togglePopover(),
};

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input:not([type=checkbox]), select")) return;
  const link = /^[1-9]$/.test(event.key) && all("nav.pages a")[event.key - 1];
  const action = link ? () => link.click() : shortcuts[event.key];
  if (action) {
    event.preventDefault();
    action();
  }
});

addEventListener("change", ({ target }) => {
  if (target.id === "pick-all") all("[name=pick]").forEach((box) => (box.checked = target.checked));
  if (one("#picked")) one("#picked").textContent = `${all("[name=pick]:checked").length} selected`;
});

addEventListener("DOMContentLoaded", () => {
  one("#theme").addEventListener("click", switchTheme);
  // A notice is shown once, not again on a reload.
  const url = new URL(location.href);
  for (const name of ["did", "changed"]) url.searchParams.delete(name);
  history.replaceState(null, "", url);
  one("#refresh")?.addEventListener("click", togglePause);
  scheduleRefresh();
});
