// Every element is made here, and strings only ever become text nodes: nothing that a model wrote is parsed as HTML.

const RUNS = JSON.parse(document.getElementById("runs").textContent);
const SEVERAL = RUNS.length > 1;
const ENV_NAMES = [...new Set(RUNS.flatMap((run) => run.envs.map((env) => env.name)))];
const COLOURS = ["#3b76f0", "#e0567f", "#0f9f8f", "#9a5be0", "#d08a12", "#5b9b2d", "#1d9bd1", "#8b7765"];

/** el("p.small.faint", {properties}, ...children). The properties are optional; null and false children are left out. */
function el(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (rest[0]?.constructor === Object) Object.assign(element, rest.shift());
  element.append(...rest.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

function section(id, title, ...children) {
  document.querySelector("nav").append(el("a", { href: `#${id}` }, title));
  return el("section", { id }, id !== "overview" && el("h2", title), children);
}

function table(heads, rows) {
  const head = el(
    "thead",
    el(
      "tr",
      heads.map((text) => el("th", text)),
    ),
  );
  const body = el(
    "tbody",
    rows.map((cells) =>
      el(
        "tr",
        cells.map((cell) => el("td", cell)),
      ),
    ),
  );
  return el("div.scrolls", el("table", head, body));
}

/** A <details> whose content is made when it is first opened. */
function folded(title, content) {
  const details = el("details", el("summary", title));
  details.addEventListener("toggle", () => details.append(content()), { once: true });
  return details;
}

function choice(labels, onchange) {
  return el(
    "select",
    { onchange },
    labels.map((label) => el("option", label)),
  );
}

function keyed(colour, text) {
  return el("span", el("span.key", { style: `background: ${colour}` }), text);
}

const envColour = (name) => COLOURS[ENV_NAMES.indexOf(name) % COLOURS.length] ?? "gray";
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const stepsText = (first, last) => (first === last ? `step ${first}` : `steps ${first} to ${last}`);
const signed = (value) => (value > 0 ? "+" : "") + figure(value);

/** Rounding never turns some into none, nor most into all. */
function percent(share) {
  if (share > 0 && share < 0.01) return "under 1%";
  return `${Math.min(Math.round(100 * share), share < 1 ? 99 : 100)}%`;
}

function figure(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size < 1e-9) return "0.00";
  return size >= 1000 ? Math.round(value).toLocaleString("en") : size < 0.01 ? value.toPrecision(2) : value.toFixed(2);
}

function duration(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** Control characters become their pictures, and those that turn the text around become escapes. */
function visible(text) {
  return text
    .replace(/[\x00-\x08\x0b\x0c\x0e-\x1f]/g, (char) => String.fromCharCode(0x2400 + char.charCodeAt(0)))
    .replace(/[\u202a-\u202e\u2066-\u2069]/g, (char) => `\\u${char.charCodeAt(0).toString(16)}`);
}
