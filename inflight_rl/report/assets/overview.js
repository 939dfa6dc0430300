// The top of the page: what the runs are, their problems, what is worth a look, and each environment's first and last reward.

function overviewSection() {
  const findings = RUNS.flatMap((run) => run.findings.map((finding) => findingCard(run, finding)));
  const title = SEVERAL ? `${RUNS.length} runs compared` : RUNS[0].name;
  const settings = SEVERAL && settingsCard();
  const cards = [RUNS.map(problemsCard), findings, resultsCard(), settings];
  return section("overview", "Overview", el("h1", title), RUNS.map(runLines), cards);
}

function runLines(run) {
  const facts = [
    run.model,
    `step ${run.step.toLocaleString("en")}${run.max_steps ? ` of ${run.max_steps.toLocaleString("en")}` : ""}`,
    run.sft_steps > 0 && `${run.sft_steps.toLocaleString("en")} of them supervised`,
    run.rollouts && count(run.rollouts, "rollout"),
    run.seconds && duration(run.seconds),
    run.running && "still running",
  ];
  const name = SEVERAL && el("strong", keyed(runColour(run), run.name));
  return [
    el("p.row", name, el("span.faint", facts.filter(Boolean).join("  ·  "))),
    run.notes.map((note) => el("p.note.small.faint", visible(note))),
    run.edits.map(({ step, text }) => el("p.note.edit.small", `Edited from step ${step}: ${visible(text)}`)),
    (run.problems ?? [])
      .filter(({ over, benign }) => benign && !over)
      .map(({ cause, help }) => el("p.note.small", visible(cause), " ", withCode(help))),
    (run.problems ?? [])
      .filter(({ over, benign }) => over && !benign)
      .map(({ cause }) => el("p.note.small.faint", `Earlier, and over now: ${visible(cause)}`)),
  ];
}

function problemsCard(run) {
  const problems = (run.problems ?? []).filter(({ over, benign }) => !over && !benign);
  const items = problems.map(({ cause, help }) => el("li", el("strong", visible(cause)), el("div", withCode(help))));
  const title = count(problems.length, "problem") + (SEVERAL ? ` in ${run.name}` : "");
  return problems.length > 0 && el("div.card.problems", el("h3", title), el("ul", items));
}

function withCode(text) {
  return text.split("`").map((part, at) => (at % 2 ? el("code", visible(part)) : visible(part)));
}

function findingCard(run, finding) {
  const where = SEVERAL ? `${finding.env} in ${run.name}` : finding.env;
  const groups = finding.group_ids.map((id) => run.groups.find((group) => group.group_id === id));
  const button = el(
    "button.push",
    { onclick: () => browseFinding(run, finding) },
    `Read ${count(groups.length, "group")}`,
  );
  const isNews = finding.phrase && !finding.anomalies.some((text) => text.includes(`“${finding.phrase.text}”`));
  const anomalies = [...finding.anomalies, ...(isNews ? [phraseText(finding.phrase)] : [])];
  return el(
    "div.card.finding",
    el("div.row", el("h3", `Worth a look: ${where}, from step ${finding.step}`), groups.length > 0 && button),
    el(
      "ul",
      anomalies.map((text) => el("li", visible(text))),
    ),
    groups.length
      ? el("div.exhibit", groups.slice(0, 3).map(exhibit))
      : el("p.faint", "No group that shows it is kept."),
  );
}

function phraseText({ text, before, after, until_step: until, from_step: from }) {
  const shares = `${percent(before)} of the replies read (up to step ${until}) to ${percent(after)} (from step ${from})`;
  return `“${text}” spread from ${shares}.`;
}

function exhibit(group) {
  const rollout = group.rollouts.find((each) => each.suspect);
  const { reward, advantage } = rollout.summary;
  return el(
    "div",
    el("div.small.faint", `step ${group.step} · reward ${figure(reward)} · advantage ${signed(advantage)}`),
    [...group.prompt.slice(-1), ...rollout.turns.filter((turn) => turn.role === "assistant").slice(-1)].map((turn) =>
      turnView(turn, group),
    ),
    answerView(group),
  );
}

function resultsCard() {
  const rows = ENV_NAMES.flatMap((name) =>
    withEnv(name).map(([run, env]) => {
      const [first, last] = [env.evaluations.find(({ step }) => step >= run.sft_steps), env.evaluations.at(-1)];
      const change = first !== last && first?.reward != null && last.reward != null ? last.reward - first.reward : null;
      const leftOut = env.left_out > 0 && el("div.small.alert", `${percent(env.left_out)} of all its groups left out`);
      const clear = change && Math.abs(change) > 2 * Math.hypot(first.stderr ?? Infinity, last.stderr ?? Infinity);
      return [
        [SEVERAL ? name : keyed(envColour(name), name), env.eval_metric && el("span.faint", ` (${env.eval_metric})`)],
        ...(SEVERAL ? [keyed(runColour(run), run.name)] : []),
        [env.reward ? levelsView(...env.reward) : "–", leftOut],
        first ? [...new Set([first, last])].map(evaluationText).join("  →  ") : el("span.faint", "not evaluated"),
        env.edited_at && change != null
          ? el("span.faint", `${signed(change)}, across an edit at step ${env.edited_at}`)
          : el(clear ? `strong.${change > 0 ? "good" : "bad"}` : "span.faint", signed(change)),
        last?.examples != null ? `${last.examples}${last.failures ? `, and ${last.failures} that failed` : ""}` : "–",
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
  const isCalm = (run) => !run.findings.length && run.problems?.every(({ benign }) => benign);
  const calm = RUNS.some((run) => run.step) && RUNS.every(isCalm);
  const verdict =
    `Nothing stands out${RUNS.some((run) => run.edits.length) ? " between the edits" : ""}: no health check fails, ` +
    "no reward jumped or fell, no measure parted from it, and no single reply took over.";
  return rows.length > 0 && el("div.card", { id: "results" }, table(heads, rows), calm && el("p.small.faint", verdict));
}

function levelsView(...levels) {
  const steps = levels.map(({ first, last }) => stepsText(first, last));
  return [levels.map((level) => figure(level.mean)).join("  →  "), el("div.small.faint", steps.join(", "))];
}

function evaluationText({ reward, stderr, left_out: leftOut }) {
  if (reward == null) return "all failed";
  const error = stderr == null ? "" : ` ± ${figure(stderr)}`;
  return figure(reward) + error + (leftOut ? ` (${percent(leftOut)} left out)` : "");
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
