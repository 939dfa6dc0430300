// The top of the page: what the runs are, what is worth a look, and each environment's first and last reward.

function overviewSection() {
  const findings = RUNS.flatMap((run) => run.findings.map((finding) => findingCard(run, finding)));
  const title = SEVERAL ? `${RUNS.length} runs compared` : RUNS[0].name;
  const settings = SEVERAL && settingsCard();
  return section("overview", "Overview", el("h1", title), RUNS.map(runLines), findings, resultsCard(), settings);
}

function runLines(run) {
  const facts = [
    run.model,
    `step ${run.step.toLocaleString("en")}${run.max_steps ? ` of ${run.max_steps.toLocaleString("en")}` : ""}`,
    run.rollouts && count(run.rollouts, "rollout"),
    run.seconds && duration(run.seconds),
    run.running && "still running",
  ];
  const name = SEVERAL && el("strong", keyed(runColour(run), run.name));
  return [
    el("p.row", name, el("span.faint", facts.filter(Boolean).join("  ·  "))),
    run.notes.map((note) => el("p.note.small.faint", visible(note))),
  ];
}

function findingCard(run, finding) {
  const where = SEVERAL ? `${finding.env} in ${run.name}` : finding.env;
  const groups = finding.group_ids.map((id) => run.groups.find((group) => group.group_id === id));
  const button = el(
    "button.push",
    { onclick: () => browseFinding(run, finding) },
    `Read ${count(groups.length, "group")}`,
  );
  const isNews = finding.phrase && !finding.signs.some((text) => text.includes(`“${finding.phrase.text}”`));
  const signs = [...finding.signs, ...(isNews ? [phraseText(finding.phrase)] : [])];
  return el(
    "div.card.finding",
    el("div.row", el("h3", `Worth a look: ${where}, from step ${finding.step}`), groups.length > 0 && button),
    el(
      "ul",
      signs.map((text) => el("li", visible(text))),
    ),
    groups.length
      ? el("div.exhibit", groups.slice(0, 3).map(exhibit))
      : el("p.faint", "No group that shows it is kept."),
  );
}

function phraseText({ text, before, after }) {
  return `“${text}” spread from ${percent(before)} of the replies to ${percent(after)}.`;
}

function exhibit(group) {
  const rollout = group.rollouts.find((each) => each.suspect);
  const { reward, advantage } = rollout.summary;
  return el(
    "div",
    el("div.small.faint", `step ${group.step} · reward ${figure(reward)} · advantage ${signed(advantage)}`),
    [...group.prompt.slice(-1), ...rollout.turns.filter((turn) => turn.role === "assistant").slice(-1)].map(turnView),
  );
}

function resultsCard() {
  const rows = ENV_NAMES.flatMap((name) =>
    withEnv(name).map(([run, env]) => {
      const [first, last] = [env.evaluations[0], env.evaluations.at(-1)];
      const change = first !== last ? last.reward - first.reward : null;
      const clear = change && Math.abs(change) > 2 * Math.hypot(first.stderr ?? Infinity, last.stderr ?? Infinity);
      return [
        [SEVERAL ? name : keyed(envColour(name), name), env.eval_metric && el("span.faint", ` (${env.eval_metric})`)],
        ...(SEVERAL ? [keyed(runColour(run), run.name)] : []),
        env.reward ? env.reward.map(figure).join("  →  ") : "–",
        first ? [...new Set([first, last])].map(evaluationText).join("  →  ") : el("span.faint", "not evaluated"),
        el(clear ? `strong.${change > 0 ? "good" : "bad"}` : "span.faint", signed(change)),
        last?.examples ? `${last.examples}${last.failures ? `, and ${last.failures} that failed` : ""}` : "–",
      ];
    }),
  );
  const heads = [
    "environment",
    ...(SEVERAL ? ["run"] : []),
    "training reward",
    "held-out reward",
    "change",
    "held-out examples",
  ];
  const calm = RUNS.some((run) => run.step) && !RUNS.some((run) => run.findings.length);
  const verdict =
    "Nothing stands out: no reward jumped or fell, no measure parted from it, and no single reply took over.";
  return rows.length > 0 && el("div.card", { id: "results" }, table(heads, rows), calm && el("p.small.faint", verdict));
}

function evaluationText({ reward, stderr }) {
  return figure(reward) + (stderr == null ? "" : ` ± ${figure(stderr)}`);
}

function settingsCard() {
  const settings = RUNS.map((run) => new Map(run.settings));
  const rows = [...new Set(settings.flatMap((each) => [...each.keys()]))]
    .map((key) => [key, settings.map((each) => each.get(key) ?? "–")])
    .filter(([, values]) => new Set(values).size > 1)
    .map(([key, values]) => [el("code", key), ...values]);
  const heads = ["settings that differ", ...RUNS.map((run) => keyed(runColour(run), run.name))];
  const [top, rest] = [rows.slice(0, 12), rows.slice(12)];
  if (!rows.length) return el("p.faint", "The runs' settings for learning are the same.");
  return el(
    "div.card",
    { id: "settings" },
    table(heads, top),
    rest.length > 0 && folded(`${rest.length} more`, () => table(heads, rest)),
  );
}

/** `[run, env]` for each run that has this environment. */
function withEnv(name) {
  return RUNS.flatMap((run) => run.envs.filter((env) => env.name === name).map((env) => [run, env]));
}
