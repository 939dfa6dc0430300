// The browser of groups: filters, the list of those that match, and the one that is open.

const LISTED = 100; // at a time
const browser = { finding: null };

function groupsSection() {
  if (!RUNS.some((run) => run.groups.length)) return null;
  const changed = () => {
    browser.finding = null;
    listGroups();
  };
  const input = (type, ariaLabel, placeholder) =>
    el("input", { type, ariaLabel, placeholder, step: "any", oninput: changed });
  const fields = (browser.fields = {
    run: Object.assign(
      choice(
        RUNS.map((run) => run.name),
        changed,
      ),
      { ariaLabel: "Run" },
    ),
    env: Object.assign(choice(["all", ...ENV_NAMES], changed), { ariaLabel: "Environment" }),
    firstStep: input("number", "First step", "from"),
    lastStep: input("number", "Last step", "to"),
    leastReward: input("number", "Least reward", "from"),
    mostReward: input("number", "Most reward", "to"),
    words: input("search", "Text", "in a transcript"),
  });
  const field = (name, ...controls) => el("label", el("span", name), controls);
  Object.assign(browser, {
    status: el("p.small.faint", { id: "matches" }),
    list: el("div.card.list"),
    open: el("div.card", { id: "group" }),
  });
  const filters = el(
    "div.card.filters",
    SEVERAL && field("run", fields.run),
    field("environment", fields.env),
    field("step", fields.firstStep, " ", fields.lastStep),
    field("a rollout's reward", fields.leastReward, " ", fields.mostReward),
    field("text", fields.words),
    el("button", { onclick: () => setFilters(RUNS[fields.run.selectedIndex]) }, "Clear"),
  );
  setFilters(RUNS.find((run) => run.groups.length));
  return section("groups", "Groups", filters, browser.status, el("div.browser", browser.list, browser.open));
}

function browseFinding(run, finding) {
  setFilters(run, { env: finding.env, finding });
  document.getElementById("groups").scrollIntoView();
}

/** The groups of the nearest step that has any in the page. */
function browseStep(run, env, step) {
  const steps = run.groups.filter((group) => group.env === env).map((group) => group.step);
  if (!steps.length) return;
  setFilters(run, {
    env,
    step: steps.reduce((best, each) => (Math.abs(each - step) < Math.abs(best - step) ? each : best)),
  });
  document.getElementById("groups").scrollIntoView();
}

function setFilters(run, { env, step = "", finding = null } = {}) {
  const { fields } = browser;
  fields.run.selectedIndex = RUNS.indexOf(run);
  fields.env.selectedIndex = ENV_NAMES.indexOf(env) + 1;
  fields.firstStep.value = fields.lastStep.value = step;
  fields.leastReward.value = fields.mostReward.value = fields.words.value = "";
  browser.finding = finding;
  listGroups();
}

function matchingGroups(run) {
  const { fields, finding } = browser;
  if (finding) return finding.group_ids.map((id) => run.groups.find((group) => group.group_id === id));
  const within = (value, least, most) => !(value < least.valueAsNumber) && !(value > most.valueAsNumber); // NaN if empty
  const words = searchable(fields.words.value);
  return run.groups.filter(
    (group) =>
      (!fields.env.selectedIndex || group.env === ENV_NAMES[fields.env.selectedIndex - 1]) &&
      within(group.step, fields.firstStep, fields.lastStep) &&
      group.rollouts.some(({ summary }) => within(summary.reward, fields.leastReward, fields.mostReward)) &&
      (!words || allText(group).includes(words)),
  );
}

const searchable = (text) => text.toLowerCase().replace(/\s+/g, " ").trim();

function allText(group) {
  group.text ??= searchable(
    [group.prompt, ...group.rollouts.map(({ turns }) => turns)].flat().flatMap(turnTexts).concat(group.answer).join(" "),
  );
  return group.text;
}

function listGroups() {
  const run = RUNS[browser.fields.run.selectedIndex];
  const groups = matchingGroups(run);
  const shown = browser.finding
    ? `${count(groups.length, "group")} with rollouts that show the change, those where it was advantaged first.`
    : `${count(groups.length, "group")} ${groups.length === 1 ? "matches" : "match"}.`;
  const total = `${run.total_is_exact ? "" : "about "}${count(run.total_groups, "group")}`;
  const sampled = [
    ` This page holds a sample: ${run.groups.length.toLocaleString("en")} of ${total}. For other steps, run `,
    el("code", "rl report RUN --step FIRST:LAST"),
  ];
  browser.status.replaceChildren(shown, ...(run.groups.length < run.total_groups ? sampled : []));
  browser.list.replaceChildren();
  browser.list.scrollTop = 0;
  browser.list.hidden = browser.open.hidden = !groups.length;
  listMore(groups);
  browser.list.firstChild?.click();
}

function listMore(groups) {
  browser.list.append(...groups.slice(0, LISTED).map(groupButton));
  if (groups.length <= LISTED) return;
  const more = el("button", `${count(groups.length - LISTED, "more group")}…`);
  more.onclick = () => {
    more.remove();
    listMore(groups.slice(LISTED));
  };
  browser.list.append(more);
}

function groupButton(group) {
  const reward = figure(mean(group.rollouts.map(({ summary }) => summary.reward)));
  const suspect = group.rollouts.some((rollout) => rollout.suspect);
  const button = el(
    "button",
    el(
      "div.row",
      el("strong", `step ${group.step}`),
      suspect && el("span.tag.alert", "change"),
      !group.demonstration && el("span.push", `mean ${reward}`),
    ),
    el(
      "div.small.faint",
      keyed(envColour(group.env), group.env),
      " · ",
      visible(group.prompt.at(-1)?.text?.slice(0, 80) ?? ""),
    ),
  );
  button.onclick = () => {
    browser.list.querySelector("[aria-current]")?.removeAttribute("aria-current");
    button.ariaCurrent = "true";
    browser.open.replaceChildren(...groupView(group));
  };
  return button;
}
