// The curves: a card for each environment, and one for training as a whole.

const ENV_METRICS = new Map([
  ["completion_tokens", "Reply tokens"],
  ["left_out_share", "Share of groups left out"],
]);
const RUN_METRICS = new Map([
  ["loss", "Loss"],
  ["held_out_loss", "Held-out loss on demonstrations"],
  ["grad_norm", "Gradient norm"],
  ["entropy", "Entropy"],
  ["mismatch_kl", "KL from server to trainer"],
  ["constant_share", "Share of groups with equal rewards"],
  ["truncated_share", "Share of rollouts truncated"],
  ["staleness", "Staleness"],
  ["slot_use", "Share of slots in use"],
  ["step_s", "Seconds a step"],
]);

function environmentsSection() {
  const help =
    "Bold lines are moving means. Drag to zoom, double-click to go back, and click a step to read its groups.";
  return (
    ENV_NAMES.length > 0 && section("environments", "Environments", el("p.small.faint", help), ENV_NAMES.map(envCard))
  );
}

function trainingSection() {
  const sources = RUNS.map((run) => ({ run, colour: runColour(run), curves: new Map(run.metrics) }));
  const charts = metricCharts(sources, RUN_METRICS, stepMarks(RUNS.flatMap((run) => runMarks(run))));
  const card = el("div.card", legend(), el("div.charts", charts.main), charts.others);
  return RUNS.some((run) => run.step) && section("training", "Training", card);
}

function legend() {
  return (
    SEVERAL &&
    el(
      "span.row.small",
      RUNS.map((run) => keyed(runColour(run), run.name)),
    )
  );
}

/** The warm-up's end, rewinds, and the edits that bear on an environment, or all of them. */
function runMarks(run, env) {
  const edits = run.edits.filter((edit) => !env || !edit.env || edit.env === env);
  return [
    ...(0 < run.sft_steps && run.sft_steps < run.step
      ? [{ step: run.sft_steps, text: "RL begins", colour: themed("faint") }]
      : []),
    ...run.rewinds.map((step) => ({ step, text: "rewound", colour: themed("faint") })),
    ...[...new Set(edits.map(({ step }) => step))].map((step) => ({ step, text: "edited", colour: themed("accent") })),
  ];
}

function envCard(name) {
  const pairs = withEnv(name);
  const sources = (kind) =>
    pairs.map(([run, env]) => ({
      run,
      env,
      colour: SEVERAL ? runColour(run) : envColour(name),
      curves: new Map(env[kind]),
    }));
  const marks = pairs.flatMap(([run]) => [
    ...runMarks(run, name),
    ...run.findings
      .filter((finding) => finding.env === name)
      .map(({ step }) => ({ step, text: `step ${step}`, colour: SEVERAL ? runColour(run) : themed("alert") })),
  ]);
  const layout = { ...stepMarks(marks), onclick: (point) => browseStep(RUNS[point.data.meta], name, point.x) };
  const weights = new Map(pairs.flatMap(([, env]) => env.weights));
  const components = curveNames(sources("components")).map((key) => {
    const kind = weights.get(key) ? ` weight ${weights.get(key)}` : weights.size ? " not rewarded" : "";
    return comparedChart([key, el("span.faint", kind)], sources("components"), key, layout);
  });
  const leavesOut = pairs.some(([, env]) => env.left_out > 0);
  const titles = new Map([...ENV_METRICS].filter(([key]) => leavesOut || key !== "left_out_share"));
  const metrics = metricCharts(sources("metrics"), titles, layout, "reward");
  const phrases = pairs
    .filter(([, env]) => env.phrase)
    .map(([run, env]) => {
      return el("span.small.faint", SEVERAL && `${run.name}: `, visible(phraseText(env.phrase)));
    });
  return el(
    "div.card.env",
    el("div.row", el("h3", SEVERAL ? name : keyed(envColour(name), name)), legend(), phrases),
    el("div.charts", rewardChart(sources("metrics"), layout), components, metrics.main),
    metrics.others,
  );
}

function rewardChart(sources, layout) {
  const traces = sources.flatMap(({ run, env, colour, curves }) => {
    const [prefix, heldOut] = SEVERAL ? [`${run.name}, `, colour] : ["", themed("text")];
    const own = curves.has("reward") ? curveTraces(curves.get("reward"), colour, `${prefix}training`, run.edits) : [];
    if (env.evaluations.length) own.push(evaluationTrace(env.evaluations, heldOut, `${prefix}held out`));
    return own.map((trace) => ({ ...trace, meta: RUNS.indexOf(run) }));
  });
  if (!traces.length) return el("p.faint", "No rollouts yet.");
  const evaluated = sources.find(({ env }) => env.evaluations.length)?.env;
  const key = evaluated ? ` ○ held-out ${evaluated.eval_metric ?? "reward"}, ± one standard error` : "";
  const made = chart(["Reward ", el("span.faint", ` — training ${key}`)], traces, layout);
  made.classList.add("wide");
  return made;
}

/** Charts of the metrics that have `titles`, and a fold with all the others but `drawn`. */
function metricCharts(sources, titles, layout, drawn) {
  const names = curveNames(sources);
  const rest = names.filter((key) => !titles.has(key) && key !== drawn).sort();
  const charts = (keys) => keys.map((key) => comparedChart(titles.get(key) ?? key, sources, key, layout));
  return {
    main: charts([...titles.keys()].filter((key) => names.includes(key))),
    others: rest.length > 0 && folded(`${rest.length} more metrics`, () => el("div.charts", charts(rest))),
  };
}

function curveNames(sources) {
  return [...new Set(sources.flatMap(({ curves }) => [...curves.keys()]))];
}

function comparedChart(title, sources, key, layout) {
  const traces = sources
    .filter(({ curves }) => curves.has(key))
    .flatMap(({ run, colour, curves }) =>
      curveTraces(curves.get(key), colour, SEVERAL ? run.name : key, run.edits).map((trace) => ({
        ...trace,
        meta: RUNS.indexOf(run),
      })),
    );
  return chart(title, traces, layout);
}
