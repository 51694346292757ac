// What outlives a reload: the key and the chat. They stay in this tab, for this server alone.

const LONGEST_AWAY_MS = 10 * 60_000;

const NAME = `stagecoach ${location.pathname}`; // Servers may share a host, under route prefixes.

// A browser gives a closed tab its storage back when somebody reopens or restores it, perhaps
// somebody else. That looks like a step back in history, or at least like a long absence.
function load() {
  try {
    const { values, left } = JSON.parse(sessionStorage.getItem(NAME));
    const [{ type }] = performance.getEntriesByType("navigation");
    return type === "back_forward" || Date.now() - left > LONGEST_AWAY_MS ? {} : { ...values };
  } catch {
    return {};
  }
}

function store(isFirst = false) {
  try {
    if (!isFirst && !sessionStorage.getItem(NAME)) return; // Whoever wiped it does not want it back.
    sessionStorage.removeItem(NAME);
    sessionStorage.setItem(NAME, JSON.stringify({ values, left: Date.now() }));
  } catch {
    // Storage is full or forbidden. The page works without it, until a reload.
  }
}

const values = load();
store(true);
addEventListener("pagehide", () => store());

export const kept = (name) => values[name] ?? null;

export function keep(name, value) {
  values[name] = value;
  store();
}
